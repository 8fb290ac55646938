"""What a test of a fleet does inside its console. `Fleet.call` runs these in `tailtuner shell`."""

from benchmarks.slo import parse_slo
from benchmarks.workloads.spec import Load, Workload
from console.jobs.events import add_event
from console.jobs.tasks import execute_job
from console.retention.tasks import expire_old
from console.runs.services import start_run
from console.studies.services import start_study
from console.targets.models import Check
from console.targets.selectors import target_named
from tuner.searches import SearchSpec
from tuner.space import parse_space


def start_jobs(target_name, *, knobs="", start=None, copies=1, **load):
    """Studies if there are knobs, and runs otherwise. Gives their numbers."""
    target = target_named(target_name)
    common = {
        "target": target,
        "slo": parse_slo(["e2e:p50<=9s"]),
        "workload": Workload(output_tokens="4"),
        "load": Load(**load),
        "created_by": "test",
    }
    if not knobs:
        return [start_run(**common).pk for _ in range(copies)]
    request = SearchSpec(space=parse_space(knobs.split(), target.spec.engine), start=start or {}, strategy="grid")
    return [start_study(request, **common).pk for _ in range(copies)]


def deliver(stream, *, times):
    for _ in range(times):
        execute_job.apply_async([stream], queue="default")


def expire_an_old_job():
    """Gives its stream."""
    check = Check.objects.create(target_snapshot={}, state="completed", ended_at="2001-01-01T00:00Z")
    add_event(check.stream, "end", {})
    expire_old.delay()
    return check.stream
