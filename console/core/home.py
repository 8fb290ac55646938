"""TAILTUNER_HOME: the folder that holds the database, the job queue and the secret key."""

import fcntl
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from benchmarks.errors import BadInput


def home_folder() -> Path:
    home = Path(os.environ.get("TAILTUNER_HOME") or "~/.tailtuner").expanduser().absolute()
    try:
        home.mkdir(mode=0o700, parents=True, exist_ok=True)
        (home / "lock").touch()
    except OSError as error:
        raise BadInput(f"Cannot write to {home}: {error.strerror}. Set TAILTUNER_HOME to a folder of yours.") from None
    return home


@contextmanager
def locked(home: Path) -> Iterator[None]:
    """Two commands may be the first at once."""
    with (home / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def secret_key(home: Path) -> str:
    if given := os.environ.get("TAILTUNER_SECRET_KEY"):
        return given
    path = home / "secret-key"
    try:
        if not (path.exists() and path.read_text().strip()):
            with locked(home):
                path.touch(mode=0o600)
                if not path.read_text().strip():  # If it was lost, the database notices that this is another.
                    path.write_text(secrets.token_urlsafe(50))
        return path.read_text().strip()
    except (OSError, UnicodeError) as error:
        raise BadInput(
            f"Cannot read the secret key in {path} ({error}). Put it back, or set TAILTUNER_SECRET_KEY."
        ) from None
