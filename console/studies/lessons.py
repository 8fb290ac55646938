"""What earlier studies learned about a target and a workload."""

from benchmarks.engines.knobs import engine_part
from console.jobs.models import State
from console.studies.models import Study
from tuner.plan import Lessons

_STUDIES_READ = 50
_SERVER_FIELDS = ("url", "command", "launcher", "knobs", "model", "engine_name", "gpu_model", "gpu_count")


def lessons_for(study: Study, goal: str) -> Lessons:
    """From studies of the very same server and requests; a changed command starts afresh."""
    recent = Study.objects.filter(findings__isnull=False).for_listing()[:_STUDIES_READ]
    alike = [each for each in recent if not each.is_sweep and _subject(each) == _subject(study)]
    winners = [each.best.knobs for each in alike if each.best and (each.plan.goal, each.slo) == (goal, study.slo)]
    # A failure may have been a busy GPU, so only the last study's are heeded; the next one tries them again.
    failed = [
        trial for each in alike[:1] for trial in each.trials.filter(state=State.FAILED, counts=True).for_listing()
    ]
    return Lessons(winners=tuple(winners), failures=tuple(engine_part(trial.knobs) for trial in failed))


def _subject(study: Study) -> tuple[object, ...]:
    spec, workload = study.spec, study.workload
    requests = workload.prompt_tokens, workload.output_tokens, workload.shared_prefix_tokens, workload.api
    return *(getattr(spec, name) for name in _SERVER_FIELDS), *requests, workload.file and workload.file.digest
