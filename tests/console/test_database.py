"""Values on which SQLite and PostgreSQL differ by nature. CI runs these on both."""

import io
import math
from concurrent.futures import ThreadPoolExecutor

import pytest
from django.apps import apps
from django.contrib.auth.models import User
from django.db import connection, models

from benchmarks.errors import BadInput
from console.alerts.models import Receiver
from console.backups.archive import Reader
from console.backups.services import dump
from console.core.database import fields
from console.core.database.configuration import database_settings
from console.core.database.keys import key_problem
from console.core.database.models import KeyFingerprint
from console.core.secrets import Secrets
from console.jobs.models import Event
from console.targets.models import Target


def stored_json(data):
    return Event.objects.get(pk=Event.objects.create(stream="run-1", sequence=1, kind="x", data=data).pk).data


def test_nul_and_half_a_surrogate_are_replaced_in_text_and_can_be_searched_for():
    Target.objects.create(name="a\0b\ud83d c 😀")
    assert Target.objects.get(name__startswith="a\0b").name == "a\ufffdb\ufffd c 😀"


def test_nul_can_be_searched_for_in_djangos_own_tables_and_in_json():
    stored_json({"a": {"b": "\0"}})
    assert (User.objects.filter(username="\0").count(), Event.objects.filter(data__a__b="\0").count()) == (0, 1)


def test_every_model_has_the_fields_that_are_alike_on_both():
    own = [model for model in apps.get_models() if model.__module__.startswith("console.")]
    kinds = {type(field) for model in own for field in model._meta.fields}
    limited = {kind for kind in kinds if issubclass(kind, models.CharField | models.JSONField | models.IntegerField)}
    assert limited == {fields.CharField, fields.JSONField, models.PositiveBigIntegerField, models.BigAutoField}


def test_json_loses_only_what_it_cannot_hold():
    given = {"k\0": ["\0", "\ud83d", "😀", "\\u0000", "NaN"], "figures": [math.nan, math.inf, -math.inf, 0.1]}
    assert stored_json(given) == {
        "k\ufffd": ["\ufffd", "\ufffd", "😀", "\\u0000", "NaN"],
        "figures": [None, None, None, 0.1],
    }


def test_json_keeps_its_key_order_and_its_floats():
    stored = stored_json({"max_num_seqs": 1e22, "a": 2.0, "concurrency": 5e-324})
    assert repr(stored) == "{'max_num_seqs': 1e+22, 'a': 2.0, 'concurrency': 5e-324}"


def test_json_can_be_filtered_by_value_and_by_key():
    stored_json({"state": "failed", "count": 3})
    for lookup in ({"data": {"state": "failed", "count": 3}}, {"data__state": "failed"}, {"data__count__gt": 2}):
        assert Event.objects.filter(**lookup).count() == 1
    for lookup in ({"data__has_key": "count"}, {"data__has_keys": ["count"]}, {"data__has_any_keys": ["count", "b"]}):
        assert Event.objects.filter(**lookup).count() == 1
    assert Event.objects.filter(data__has_keys=["count", "b"]).count() == 0
    assert Event.objects.filter(data__state="completed").count() == 0
    assert list(Event.objects.order_by("data__state").values_list("data__state", "data__count")) == [("failed", 3)]


def test_long_names_and_large_counts_are_kept_whole():
    target = Target.objects.create(name="n" * 2000, gpu_count=2**40)
    assert Target.objects.values_list("name", "gpu_count").get(pk=target.pk) == ("n" * 2000, 2**40)


def test_a_backup_shows_one_moment_and_holds_up_no_writer():
    def add_target():
        Target.objects.create(name="during")
        connection.close()

    class Interrupted(io.BytesIO):
        def write(self, data):
            if not self.tell():
                with ThreadPoolExecutor() as other:
                    other.submit(add_target).result()
            return super().write(data)

    Target.objects.create(name="before")
    dump(file := Interrupted())
    file.seek(0)
    rows = {
        table.model: [dict(zip(table.columns, row, strict=True)) for row in rows]
        for table, rows in Reader(file).tables()
    }
    assert [target["name"] for target in rows["targets.target"]] == ["before"]
    assert Target.objects.count() == 2


@pytest.mark.parametrize(
    "url", ["db:5432", "mysql://u:hunter2@db/x", "postgresql://u:hunter2@db", "postgres://u:hunter2/@db/x"]
)
def test_an_unusable_database_url_is_explained_without_its_password(url, monkeypatch, tmp_path):
    monkeypatch.setenv("DATABASE_URL", url)
    with pytest.raises(BadInput, match="postgresql://USER") as refused:
        database_settings(tmp_path)
    assert "hunter2" not in str(refused.value)


def test_a_receivers_url_alone_tells_that_a_key_is_not_the_databases(settings):
    KeyFingerprint.objects.all().delete()
    Receiver.objects.create(name="team", sealed_url=Secrets(api_key="http://127.0.0.1:9/hook").seal())
    assert key_problem(may_write=False) is None
    settings.SECRET_KEY = "another"
    assert "is not the one" in key_problem()
