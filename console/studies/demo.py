"""The one-click demo: an ordinary study of the emulator, started from settings that waste it."""

from benchmarks.server_info import EMULATOR_OWNER
from benchmarks.workloads.spec import DEFAULT_DURATION_S, Load
from console.runs.services import fresh_seed
from console.slos.models import StoredSlo
from console.studies.models import Study
from console.studies.services import start_study
from console.targets.models import Target
from console.targets.services import set_access
from console.workloads.models import StoredWorkload
from tuner.planning import StudyRequest
from tuner.space import Dimension

_NAME = "Demo (simulated)"
_COMMAND = (
    f"{EMULATOR_OWNER} serve demo --max-num-seqs 8 "
    """--speculative-config '{"method":"ngram","num_speculative_tokens":8}'"""
)
_OBJECTIVES = "e2e:p99<=400ms"
_LENGTHS = {"prompt_tokens": "32..96", "output_tokens": "8..24"}


def start_demo(*, created_by: str) -> Study:
    """Its target, SLO and workload are stored for users to try; the study itself ignores their later edits."""
    target = Target(name=_NAME)
    set_access(target, command=_COMMAND, may_set_command=True)
    target.pk = Target.objects.get_or_create(name=_NAME, defaults={"command": target.command})[0].pk
    StoredSlo.objects.get_or_create(name="Demo", defaults={"objectives": _OBJECTIVES})
    StoredWorkload.objects.get_or_create(name="Demo", defaults=_LENGTHS)
    space = (
        Dimension(name="concurrency", low=1, high=128),
        Dimension(name="max_num_seqs", low=1, high=128),
        Dimension(name="spec_width", low=0, high=8),
    )
    return start_study(
        StudyRequest(space=space, start={"concurrency": 8}, budget_s=90, length_is_free=True),
        target=target,
        slo=StoredSlo(objectives=_OBJECTIVES).slo,
        workload=StoredWorkload(name="Demo", **_LENGTHS).workload,
        load=Load(duration_s=DEFAULT_DURATION_S, seed=fresh_seed()),
        created_by=created_by,
    )
