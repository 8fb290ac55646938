"""What a factsheet takes from its owner, and not from a measurement."""

import msgspec

from benchmarks.errors import BadInput
from benchmarks.options import options_of
from console.jobs.models import Job
from console.jobs.target_spec import MAX_NOTE_CHARS
from console.targets.requests import Footprint

_TEXTS = ("model_revision", "intended_use", "limits")


class Inputs(msgspec.Struct, frozen=True, kw_only=True):
    """None: as the target has it."""

    model_revision: str | None = None
    intended_use: str | None = None
    limits: str | None = None
    price_per_hour: float | None = None
    grid_g_per_kwh: float | None = None
    pue: float | None = None

    def completed_from(self, job: Job) -> "Inputs":
        """Facts come from the time of the run. Notes, and what was entered only later, come from the target today."""
        then, now = job.spec, job.target.spec if job.target else job.spec
        values = {name: getattr(then, name) for name in self.__struct_fields__}
        values |= {name: getattr(now, name) for name in ("intended_use", "limits")}
        values |= {name: getattr(now, name) for name, value in values.items() if value is None}
        values |= {name: value for name, value in msgspec.structs.asdict(self).items() if value is not None}
        Footprint.of({name: values[name] for name in options_of(Footprint)})  # Refuses one that is out of range.
        if long := next((name for name in _TEXTS if len(values[name]) > MAX_NOTE_CHARS), None):
            raise BadInput(f"That note is over {MAX_NOTE_CHARS:,} characters. Shorten it.", field=long)
        return Inputs(**values)
