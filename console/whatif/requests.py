"""The options of a what-if."""

from typing import Literal

from benchmarks.engines.knobs import Knobs
from benchmarks.errors import BadInput
from benchmarks.options import Upload, option, options_of
from console.runs.requests import LoadRequest
from tuner.engine.profiles import PROFILES
from tuner.policies.settings import Policies
from tuner.simulator.fleet import Fleet

DEFAULT_SEED = 0  # Fixed, so that two what-ifs differ only in what was changed.

_ONE_OF = (("runs", "target", "profile", "token_ms", "records"), ("capacity", "scenario", "scenario_text"))
_NOT_SET_BY_A_SCENARIO = ("scenario", "scenario_text", "seed", "trace", "workload", "speed", "knobs")


class SimulationRequest(LoadRequest, frozen=True, kw_only=True):
    omits = ("workers",)

    records: Upload | None = option(
        flag="--fit",
        group="which engine",
        metavar="RECORDS.csv",
        help="simulate a twin fitted to these records files; several loads fit best",
        argparse={"nargs": "+", "action": "extend"},
        label="Records file",
        hint="With start_s, ttft_s, e2e_s, prompt_tokens and output_tokens, or a result of vllm bench serve. "
        "To ask several questions of it, import it as runs first.",
        description="Fit a twin to this CSV text. Import a larger file, and give its runs.",
    )
    runs: tuple[int, ...] = option(
        (),
        flag="--run",
        group="which engine",
        help="simulate a twin fitted to these runs, up to 50 of one model; the last gives its knobs",
        argparse={"nargs": "+", "action": "extend", "type": int},
    )
    target: str | None = option(
        group="which engine",
        metavar="NAME",
        help="simulate a twin fitted to the target's 12 latest runs and trials",
        description="Fit a twin to this target's recent runs.",
    )
    profile: str | None = option(
        group="which engine", metavar="NAME", help=f"simulate a built-in profile: {', '.join(PROFILES)}"
    )
    token_ms: float | None = option(
        range=(0.001, 60_000),
        subject="The time for a step, in ms,",
        group="which engine",
        metavar="MS",
        help="simulate a textbook server: every step takes this long, and prompts take no time",
        label="Time for a step (ms)",
        initial=20,
    )
    knobs: Knobs = option(
        {},
        flag="--set",
        group="engine",
        help="set max_num_seqs, max_num_batched_tokens, spec_width, prefix_caching or gpu_memory_utilization",
        description="Engine knobs, on top of those in force.",
    )
    model: str | None = option(group="engine", help="the model's name in the report")
    fleet: Fleet
    # These two are short for policies.
    bins: str | None = option(
        group="fleet",
        metavar="K",
        help="batch requests in K equally full bins of output length (default 1)",
        in_api=False,
    )
    lengths: Literal["true", "predicted"] | None = option(
        group="fleet", help="the output lengths that bins and shortest-first go by (default true)", in_api=False
    )
    policies: Knobs = option(
        {},
        flag="--policy",
        group="fleet",
        help=f"set a traffic policy: {', '.join(options_of(Policies))}",
        example={"hedge": "on"},
    )
    capacity: bool = option(
        False,
        group="which question",
        help="find the fewest replicas that meet the SLO",
        description="Find the fewest replicas that meet the SLO.",
    )
    scenario: str | None = option(
        group="which question",
        metavar="NAME|FILE",
        help="run an experiment: one that ships, or a TOML file",
        description="Run an experiment that ships.",
    )
    scenario_text: Upload | None = option(flag=None, description="Run this experiment, in TOML.")
    price_per_hour: float | None = option(
        group="question",
        help="what one replica costs an hour, for --capacity (default: the target's price)",
        label="Price of a replica per hour",
        hint="Blank takes the target's, if it has one.",
        description="What one replica costs an hour, for `capacity`.",
    )
    spare: int = option(
        0,
        range=(0, 1000),
        subject="The number of spare replicas",
        group="question",
        metavar="N",
        help="replicas to add to those that --capacity finds (default 0)",
        label="Spare replicas",
        hint="Beyond those that the traffic needs, for a failure or an upgrade.",
        description="Replicas to add to those that `capacity` finds.",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        options = options_of(SimulationRequest)
        changed = [name for name, value in self.given.items() if value != options[name].default]
        for names in _ONE_OF:
            if len(both := [name for name in names if name in changed]) > 1:
                raise BadInput(f"Give {both[0]} or {both[1]}, not both.", field=both[1])
        if self.is_experiment:
            for name in changed:
                if name not in _NOT_SET_BY_A_SCENARIO and options[name].group not in ("which engine", "reading"):
                    raise BadInput(
                        f"{options[name].flag} does not apply to a scenario, which sets that itself. "
                        "Print it with --print-scenario NAME, and edit the file."
                    )
        elif self.capacity and "replicas" in self.given:
            raise BadInput("--capacity finds the number of replicas. Leave --replicas out.")
        elif not self.capacity and self.price_per_hour is not None:
            raise BadInput("--price-per-hour prices a capacity plan. Add --capacity, or leave it out.")
        elif not self.capacity and self.spare:
            raise BadInput("--spare adds replicas to a capacity plan. Add --capacity, or leave it out.")

    @property
    def is_experiment(self) -> bool:
        return self.scenario is not None or self.scenario_text is not None
