"""What version 1 (commit 997fb63) stored, as make.py had it write it.

`team` has rows in nearly every table, as a SQLite home, a PostgreSQL database and a backup. `without-beat` has one
target, and was used only by commands that never make beat's tables.
"""

import contextlib
import gzip
import json
import sqlite3
from pathlib import Path

import psycopg

from tests.support.commands import Tailtuner

KEY = "the-key-of-version-1"
API_KEY = "sk-stored-by-version-1"
PASSWORD = "a password of version 1"
FOLDER = Path(__file__).parent
BACKUP = FOLDER / "team.backup"


def with_its_key(home, database_url=""):
    tailtuner = Tailtuner(home, database_url=database_url)
    tailtuner.env["TAILTUNER_SECRET_KEY"] = KEY
    return tailtuner


def unpack(name, home, database_url=""):
    home.mkdir()
    if database_url:
        with psycopg.connect(database_url) as database:
            database.execute(_text(f"{name}.postgres.sql.gz"))
    else:
        with contextlib.closing(sqlite3.connect(home / "tailtuner.sqlite3")) as database:
            database.executescript(_text(f"{name}.sqlite.sql.gz"))
    return with_its_key(home, database_url)


def answers():
    """What it printed for some commands in the team's home."""
    return json.loads(_text("answers.json.gz"))


def _text(name):
    return gzip.decompress((FOLDER / name).read_bytes()).decode()
