"""A home as the first release left it, dumped to SQL: two targets, two runs, a study of two trials and two users."""

import contextlib
import csv
import gzip
import io
import sqlite3
from pathlib import Path

from tests.support.commands import Tailtuner

KEY = "the-key-of-the-first-release"
_FOLDER = Path(__file__).with_name("first-release")
_FACTS = """
from django.contrib.auth.models import User
from console.targets.models import Target
from console.core.secrets import Secrets
from console.workloads.models import StoredFile
print(Secrets.unseal(Target.objects.get(name="hosted").sealed_secrets).api_key, StoredFile.objects.count())
print(User.objects.get(username="admin").check_password("an old password"))
from django.test import Client
client = Client(headers={"host": "localhost"})
client.force_login(User.objects.get(username="admin"))
paths = ["/", "/runs/1/", "/runs/2/", "/studies/1/", "/targets/", "/factsheets/runs/1/", "/factsheets/studies/1/"]
print([path for path in paths if client.get(path).status_code != 200])
"""


def with_its_key(home, database_url=""):
    tailtuner = Tailtuner(home, database_url=database_url)
    tailtuner.env["TAILTUNER_SECRET_KEY"] = KEY
    return tailtuner


def unpack(home):
    home.mkdir()
    with contextlib.closing(sqlite3.connect(home / "tailtuner.sqlite3")) as database:
        database.executescript(gzip.decompress((_FOLDER / "home.sql.gz").read_bytes()).decode())
    return with_its_key(home)


def assert_all_there(tailtuner):
    runs = {run["run"]: (run["state"], run["requests"]["ok"]) for run in tailtuner.json("runs")["runs"]}
    assert [runs[number] for number in (1, 2, 3, 4)] == [("completed", ok) for ok in (12, 4, 8, 8)]
    exported_then = csv.DictReader(io.StringIO((_FOLDER / "run-1.csv").read_text()))
    exported_now = csv.DictReader(io.StringIO(tailtuner.run("export 1").stdout))
    for then, now in zip(exported_then, exported_now, strict=True):
        assert then.items() <= now.items()
    assert tailtuner.run("shell -v0 -c", _FACTS).stdout.split() == ["sk-stored-long-ago", "1", "True", "[]"]
