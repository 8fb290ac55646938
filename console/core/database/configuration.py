"""Chooses the database."""

import os
from pathlib import Path
from typing import Any

import dj_database_url

from benchmarks.errors import BadInput

_CONNECT_TIMEOUT_S = 10
_SQLITE = {
    "ENGINE": "django.db.backends.sqlite3",
    "OPTIONS": {
        "transaction_mode": "IMMEDIATE",  # A transaction that reads and then writes would otherwise fail at once.
        "init_command": "PRAGMA journal_mode=WAL; PRAGMA synchronous=NORMAL",
        "timeout": 30,
    },
}


def database_settings(home: Path) -> dict[str, Any]:
    if not (url := os.environ.get("DATABASE_URL")):
        return _SQLITE | {"NAME": home / "tailtuner.sqlite3"}
    try:
        given: dict[str, Any] = dict(dj_database_url.parse(url))
    except ValueError:
        given = {}
    if given.get("ENGINE") == _SQLITE["ENGINE"]:
        return given | _SQLITE
    if given.get("ENGINE") != "django.db.backends.postgresql" or not given["NAME"]:
        raise BadInput(
            "DATABASE_URL does not name a PostgreSQL database. Write it as postgresql://USER:PASSWORD@HOST:5432/NAME, "
            "and percent-encode any / ? # @ or : in the password."
        )
    options = {"connect_timeout": _CONNECT_TIMEOUT_S, **given.get("OPTIONS", {})}
    return given | {"OPTIONS": options}
