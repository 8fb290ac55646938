"""What every process that tailtuner starts has in common."""

import contextlib
import os
import resource
import sys

_SECRET_VARIABLES = (
    "DATABASE_URL",
    "REDIS_URL",
    "TAILTUNER_PASSWORD",
    "TAILTUNER_METRICS_TOKEN",
    "TAILTUNER_PROMETHEUS_TOKEN",
    "TAILTUNER_LIVE_TOKEN",
    "DJANGO_SETTINGS_MODULE",
)
_SECRET_PREFIXES = ("TAILTUNER_SECRET", "TAILTUNER_TOKEN", "TAILTUNER_API_KEY", "TAILTUNER_ADMIN", "CELERY_")
_WANTED_OPEN_FILES = 65_536


def python_module(name: str) -> list[str]:
    """The command that runs a module with our packages importable. -P keeps the working directory off the path."""
    return [sys.executable, "-P", "-m", "tailtuner.child", name]


def environment_without_secrets() -> dict[str, str]:
    return {
        name: value
        for name, value in os.environ.items()
        if name not in _SECRET_VARIABLES and not name.startswith(_SECRET_PREFIXES)
    }


def allow_many_connections() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _WANTED_OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _WANTED_OPEN_FILES)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
