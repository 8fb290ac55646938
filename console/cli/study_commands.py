"""The flags of `tailtuner sweep` and `tailtuner tune`."""

from typing import Any

from console.cli import flags
from console.cli.flags import add_command
from tuner.goals import GOALS
from tuner.plan import DEFAULT_BUDGET_S, ClimbSettings
from tuner.searches import DEFAULT_STRATEGY, STRATEGIES


def add_sweep(commands: Any) -> None:
    parser = add_command(
        commands,
        "sweep",
        "sweep:sweep",
        "measure a series of loads, and find the knee",
        "tailtuner sweep --url http://localhost:8001 --concurrency 1,2,4,8,16,32",
        "tailtuner sweep --url http://localhost:8001 --rate 5..40 --points 8 --slo 'e2e:p99<=2s'",
    )
    flags.add_server(parser)
    flags.add_load(parser, series=True)


def add_tune(commands: Any) -> None:
    parser = add_command(
        commands,
        "tune",
        "tune:tune",
        "find the settings with the most goodput within an SLO",
        "# With no GPU, on the simulated server",
        "tailtuner tune --launch 'tailtuner-emulator serve demo' --slo 'e2e:p99<=1s' --budget 90s",
        "# Choose the knobs and the baseline",
        "tailtuner tune --launch 'vllm serve MODEL' --slo 'e2e:p99<=3s' \\",
        "    --knob concurrency=2..64 --knob max_num_seqs=8,16,32 --start max_num_seqs=8",
        "# Go on after a pause, a stop or a crash",
        "tailtuner tune --resume 3",
    )
    flags.add_server(parser)
    flags.add_load(parser)
    search = parser.add_argument_group("search")
    search.add_argument("--knob", action="append", default=[], metavar="NAME=LOW..HIGH|NAME=A,B,C")
    search.add_argument("--start", action="append", default=[], metavar="NAME=VALUE", help="the baseline")
    search.add_argument("--strategy", choices=STRATEGIES, default=DEFAULT_STRATEGY)
    search.add_argument(
        "--budget", type=flags.duration, default=DEFAULT_BUDGET_S, help="for the whole study (default 15m)"
    )
    search.add_argument("--goal", choices=GOALS, default="goodput", help="latency: the lowest p99 at a given load")
    search.add_argument("--resume", type=int, metavar="STUDY", help="go on from its last finished trial")
    search.add_argument("--step", action="append", default=[], metavar="NAME=SIZE", help="of hill-climb")
    search.add_argument("--rounds", type=int, default=ClimbSettings().rounds, help="of hill-climb (default 8)")
