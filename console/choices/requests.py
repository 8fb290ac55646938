"""The options of a choice."""

from benchmarks.options import Options, check_options, option
from benchmarks.workloads.spec import MAX_DURATION_S
from console.runs.requests import LoadRequest


class Terms(Options, frozen=True, kw_only=True):
    """What a choice is asked, besides its SLO and its load."""

    targets: tuple[str, ...] = option(
        (),
        flag="--target",
        group="candidates",
        metavar="NAME",
        argparse={"action": "extend", "nargs": "+"},
        help="the stored targets to compare; the first is the reference",
        description="Stored targets' names. The first is the reference.",
        example=["prod", "fp8"],
    )
    vary: dict[str, str] = option(
        {},
        group="candidates",
        metavar="NAME=A,B",
        names_once=True,
        help="add candidates: the reference with each mix of these values of image, precision, drafter or a knob",
        description="Also the reference with each mix of these: `image`, `precision`, `drafter`, or a knob.",
        example={"precision": "fp8", "tensor_parallel_size": "1,2"},
    )
    may_restart: bool = option(
        False,
        flag="--allow-restart",
        group="candidates",
        help="restart a target even if it is serving",
        label="Restart a target even if it is serving",
        description="Restart a target even if it is serving.",
    )
    budget_s: float = option(
        3600.0,
        range=(1, MAX_DURATION_S),
        subject="The budget in seconds",
        group="decision",
        help="time for all the candidates, their starts included (default 1h)",
        label="Budget",
        hint="For all the candidates, their starts included.",
        initial="1h",
    )
    spare: int = option(
        1,
        range=(0, 1000),
        subject="The number of spare replicas",
        group="decision",
        metavar="N",
        help="replicas to add to those that the rate needs (default 1)",
        label="Spare replicas",
        hint="Beyond those that the traffic needs.",
    )
    tolerance: float | None = option(
        range=(1e-6, 1),
        subject="The tolerance",
        group="decision",
        metavar="NATS",
        help="how far a candidate's answers may be from the reference's, as KL divergence a token",
        hint="How far a candidate's answers may be from the reference's, in nats. Blank: the usual.",
    )

    def __post_init__(self) -> None:
        check_options(self)


class ChoiceRequest(LoadRequest, frozen=True, kw_only=True):
    omits = ("workers", "trace_from_s", "trace_to_s")

    terms: Terms
