"""The replicas of a simulation, and what goes wrong with them."""

from typing import Literal

from benchmarks.options import Options, check_options, check_ranges, option
from benchmarks.units import DAY_S

MAX_REPLICAS = 10_000


class Fault(Options, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Trouble in the main pool, for a time."""

    replicas: int | None = None  # The first so many; None for all.
    from_s: float = 0.0
    to_s: float | None = None
    slowness: float = option(1.0, range=(0.01, 10**6))  # Stretches every step.
    error_chance: float = option(0.0, range=(0, 1))  # That an attempt fails at once.
    stall_chance: float = option(0.0, range=(0, 1))  # That an attempt is held up before it queues...
    stall_s: float = option(0.0, range=(0, DAY_S))  # ...for this long.


class Fleet(Options, frozen=True, kw_only=True, forbid_unknown_fields=True):
    replicas: int = option(
        1, range=(1, MAX_REPLICAS), group="fleet", metavar="N", help="how many replicas serve the load (default 1)"
    )
    batching: Literal["continuous", "static"] = option(
        "continuous",
        choices={"continuous": "Continuous, as in vLLM", "static": "Static, of max_num_seqs"},
        group="fleet",
        help="a static batch holds up to max_num_seqs requests (default continuous)",
    )
    fallback_replicas: int = option(
        0,
        range=(0, MAX_REPLICAS),
        group="fallback",
        metavar="N",
        help="replicas in a second pool, which policies spill or degrade to",
        label="fallback_replicas",
        hint="To spill or degrade to.",
        initial="",
    )
    fallback_speed: float = option(
        1.0,
        range=(0.01, 100),
        group="fallback",
        metavar="X",
        help="that pool's relative speed; above 1 for a smaller model (default 1)",
        label="fallback_speed",
        hint="Above 1 for a smaller model.",
        initial="",
    )
    cancels: bool = True  # False: a replica finishes work that nobody waits for, as behind some proxies.
    faults: tuple[Fault, ...] = ()

    def check(self) -> None:
        check_options(self, prefix="fleet.")
        for number, fault in enumerate(self.faults):
            ranges = {"replicas": (1, self.replicas), "from_s": (0, 10**9), "to_s": (fault.from_s, 10**9)}
            check_ranges(fault, ranges, prefix=(prefix := f"fleet.faults[{number}]."))
            check_options(fault, prefix=prefix)
