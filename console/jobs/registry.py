"""Which function carries out each kind of job, so that no model imports the code that runs it.

An app registers its functions in its module `jobs`, which is imported only when one of them is needed. They bring in
launchers, searches and the simulator, which would slow every command's start.
"""

from collections.abc import Callable
from importlib import import_module
from typing import Any, TypeVar

from django.apps import apps

from console.jobs.claims import Claim
from console.jobs.models import Job

J = TypeVar("J", bound=Job)

_executors: dict[str, Callable[[Any, Claim], None]] = {}
_recoveries: dict[str, Callable[[Any], None]] = {}


def executes(model: type[J]) -> Callable[[Callable[[J, Claim], None]], Callable[[J, Claim], None]]:
    """Decorates the function that carries out a job of this kind."""
    return lambda function: _executors.setdefault(model.kind, function)


def recovers(model: type[J]) -> Callable[[Callable[[J], None]], Callable[[J], None]]:
    """Decorates a function that makes what it can of such a job's work, after its worker has vanished."""
    return lambda function: _recoveries.setdefault(model.kind, function)


def executor_of(job: Job) -> Callable[[Any, Claim], None]:
    _import_jobs_module(job)
    return _executors[job.kind]


def recovery_of(job: Job) -> Callable[[Any], None] | None:
    _import_jobs_module(job)
    return _recoveries.get(job.kind)


def _import_jobs_module(job: Job) -> None:
    import_module(f"{apps.get_app_config(job._meta.app_label).name}.jobs")
