"""The flags of `tailtuner sweep` and `tailtuner tune`."""

from console.studies.requests import StudyRequest, SweepRequest
from typing import Any

from console.cli.flags import add_load, add_server, add_flags
from console.cli.flags import add_command
from tuner.goals import GOALS
from tuner.plan import DEFAULT_BUDGET_S, ClimbSettings
from tuner.searches import DEFAULT_STRATEGY, STRATEGIES


def add_sweep(commands: Any) -> None:
    parser = add_command(
        commands,
        "sweep",
        "studies:sweep",
        "measure a series of loads, and find the knee",
        "tailtuner sweep --url http://localhost:8001 --concurrency 1,2,4,8,16,32",
        "tailtuner sweep --url http://localhost:8001 --rate 5..40 --points 8 --slo 'e2e:p99<=2s'",
    )
    add_server(parser, SweepRequest)
    add_load(parser, SweepRequest, without=("concurrency", "rate_rps"))


def add_tune(commands: Any) -> None:
    parser = add_command(
        commands,
        "tune",
        "studies:tune",
        "find the settings with the most goodput within an SLO",
        "# With no GPU, on the simulated server",
        "tailtuner tune --launch 'tailtuner-emulator serve demo' --slo 'e2e:p99<=1s' --budget 90s",
        "# Choose the knobs and the baseline",
        "tailtuner tune --launch 'vllm serve MODEL' --slo 'e2e:p99<=3s' \\",
        "    --knob concurrency=2..64 --knob max_num_seqs=8,16,32 --start max_num_seqs=8",
        "# Go on after a pause, a stop or a crash",
        "tailtuner tune --resume 3",
    )
    add_server(parser, StudyRequest)
    add_load(parser, StudyRequest)
    add_flags(search := parser.add_argument_group("search"), StudyRequest, "search")
    search.add_argument("--resume", type=int, metavar="STUDY", help="go on from its last finished trial")
    add_flags(search, StudyRequest, "climb")
