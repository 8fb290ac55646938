import pytest
from django.db import connection, transaction

from benchmarks.slo import parse_slo
from benchmarks.workloads.spec import Load
from console.accounts.roles import Role
from console.accounts.services import add_user
from console.jobs import services as jobs
from console.runs.services import start_run
from console.slos.models import StoredSlo
from console.targets.models import Target
from console.workloads.models import StoredWorkload
from tests.support.measuring import SHORT
from tests.support.resolver import stand_in_resolver

_FILLED_BY_MIGRATE = {"auth_permission", "django_content_type"}


@pytest.fixture
def db(django_db_setup, django_db_blocker):
    """In place of pytest-django's. A job's heartbeat thread and `on_commit` need real commits, so no transaction can
    enclose a test. Deleting its rows takes a few milliseconds, where Django's flush takes hundreds."""
    with django_db_blocker.unblock():
        yield
        if connection.errors_occurred:
            connection.close()
        with transaction.atomic(), connection.cursor() as cursor:  # Foreign keys are checked at its end.
            for table in set(connection.introspection.django_table_names()) - _FILLED_BY_MIGRATE:
                cursor.execute(f"DELETE FROM {connection.ops.quote_name(table)}")


@pytest.fixture(autouse=True)
def queued(db, monkeypatch):
    """The jobs handed to Celery. The end-to-end tests have a real worker; these run jobs by hand."""
    streams = []
    monkeypatch.setattr(jobs, "_enqueue", lambda job: streams.append(job.stream))
    return streams


@pytest.fixture(autouse=True)
def _lenient(lenient_about_lag):
    """Jobs send real loads."""


@pytest.fixture(autouse=True)
def names(monkeypatch):
    """What host names resolve to. No name server is asked."""
    return stand_in_resolver(monkeypatch)


@pytest.fixture
def operator_client(client):
    client.force_login(add_user("operator", role=Role.OPERATOR, password=None))
    return client


@pytest.fixture
def target(emulator_url):
    return Target.objects.create(name="emulated", url=emulator_url, gpu_model="H100", gpu_count=2)


@pytest.fixture
def chosen(target):
    """The fields of a form that starts a job."""
    return {
        "target": target.pk,
        "workload": StoredWorkload.objects.create(name="short", prompt_tokens="8", output_tokens="4").pk,
        "slo": StoredSlo.objects.create(name="5 s", objectives="e2e:p99<=5s").pk,
        "duration_s": "0.5",
        "warmup_s": "0",
    }


@pytest.fixture
def queue_run(target):
    def queue(on=target, **load):
        load = Load(**(load or {"concurrency": 2, "requests": 6}))
        return start_run(target=on, slo=parse_slo(["e2e:p99<=5s"]), workload=SHORT, load=load, created_by="test")

    return queue
