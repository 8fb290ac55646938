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
Executor = Callable[[J, Claim], None]

_executors: dict[str, Executor[Any]] = {}
_recoveries: dict[str, Callable[[Any], None] | None] = {}


def executes(model: type[J], *, recovery: Callable[[J], None] | None = None) -> Callable[[Executor[J]], Executor[J]]:
    """Decorates what carries out a job of this kind. `recovery` saves what it can after a worker has vanished."""
    _recoveries[model.kind] = recovery
    return lambda function: _executors.setdefault(model.kind, function)


def executor_of(job: Job) -> Executor[Any]:
    _import_jobs_module(job)
    return _executors[job.kind]


def recovery_of(job: Job) -> Callable[[Any], None] | None:
    _import_jobs_module(job)
    return _recoveries.get(job.kind)


def _import_jobs_module(job: Job) -> None:
    import_module(f"{apps.get_app_config(job._meta.app_label).name}.jobs")
