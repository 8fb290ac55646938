"""The one-click demo: an ordinary study of the emulator, started from settings that waste it."""

from benchmarks.server_info import EMULATOR_OWNER
from benchmarks.workloads.spec import Load
from console.runs.services import fresh_seed
from console.slos.models import StoredSlo
from console.studies.models import Study
from console.studies.services import start_study
from console.targets.models import Target
from console.targets.services import set_access
from console.workloads.models import StoredWorkload
from tuner.plan import ClimbSettings
from tuner.space import Dimension

_NAME = "Demo (simulated)"
_COMMAND = (
    f"{EMULATOR_OWNER} serve demo --max-num-seqs 8 "
    """--speculative-config '{"method":"ngram","num_speculative_tokens":8}'"""
)
_OBJECTIVES = "e2e:p99<=300ms"
_LENGTHS = {"prompt_tokens": "32..96", "output_tokens": "8..24"}


def start_demo(*, created_by: str) -> Study:
    """Its target, SLO and workload are stored for users to try; the study itself ignores their later edits."""
    target = Target(name=_NAME)
    set_access(target, command=_COMMAND, may_set_command=True)
    target.pk = Target.objects.get_or_create(name=_NAME, defaults={"command": target.command})[0].pk
    StoredSlo.objects.get_or_create(name="Demo", defaults={"objectives": _OBJECTIVES})
    StoredWorkload.objects.get_or_create(name="Demo", defaults=_LENGTHS)
    return start_study(
        target=target,
        slo=StoredSlo(objectives=_OBJECTIVES).slo,
        workload=StoredWorkload(name="Demo", **_LENGTHS).workload,
        load=Load(duration_s=4, warmup_s=0.5, timeout_s=10, seed=fresh_seed()),
        space=(
            Dimension(name="concurrency", low=16, high=64),
            Dimension(name="max_num_seqs", low=8, high=64),
            Dimension(name="spec_width", choices=(0, 8)),
        ),
        start={"concurrency": 16},
        strategy="hill-climb",
        budget_s=100,
        climb=ClimbSettings(steps={"concurrency": 8, "max_num_seqs": 28}),
        created_by=created_by,
    )
