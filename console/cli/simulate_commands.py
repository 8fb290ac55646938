"""The flags of `tailtuner simulate`."""

from typing import Any

from console.cli import flags
from console.cli.flags import add_command
from tuner.policies.settings import LENGTHS, Policies


def add_simulate(commands: Any) -> None:
    parser = add_command(
        commands,
        "simulate",
        "simulate:simulate",
        "answer a what-if on a simulated server, with no GPU",
        "# How would the server that run 3 measured take 20 req/s?",
        "tailtuner simulate --run 3 --rate 20 --duration 10m --slo 'e2e:p99<=2s'",
        "# How many replicas does this trace need at twice its speed, and at what cost?",
        "tailtuner simulate --target prod --trace trace.csv --speed 2 --slo 'ttft:p99<=1s' \\",
        "    --capacity --price-per-hour 2.8",
        "# Would hedging help?",
        "tailtuner simulate --fit records.csv --replicas 8 --rate 100 --policy hedge=on",
        "# List the experiments that ship, run one, and make your own from it",
        "tailtuner simulate --list-scenarios",
        "tailtuner simulate --scenario bins",
        "tailtuner simulate --print-scenario bins > mine.toml",
    )
    engine = parser.add_argument_group("engine")
    which = engine.add_mutually_exclusive_group()
    which.add_argument("--fit", metavar="RECORDS.csv", help="a twin fitted to a records file")
    which.add_argument("--run", type=int, nargs="+", action="extend", metavar="RUN", help="a twin of these runs")
    which.add_argument("--target", metavar="NAME", help="a twin of a target's recent runs and trials")
    which.add_argument("--profile", metavar="NAME", help="a built-in profile, such as demo")
    which.add_argument("--token-ms", type=float, metavar="MS", help="every step takes this long, and prompts are free")
    engine.add_argument("--set", action="append", default=[], metavar="NAME=VALUE", help="an engine knob")
    engine.add_argument("--model", help="the model's name in the report")
    fleet = parser.add_argument_group("replicas and policies")
    fleet.add_argument("--replicas", type=int, metavar="N", help="default 1")
    fleet.add_argument("--batching", choices=["continuous", "static"], help="a static batch holds max_num_seqs")
    fleet.add_argument("--bins", metavar="K", help="of equal mass, by output length (default 1)")
    fleet.add_argument("--lengths", choices=LENGTHS, help="what bins and shortest-first go by (default true)")
    names = ", ".join(Policies.__struct_fields__)
    fleet.add_argument("--policy", action="append", default=[], metavar="NAME=VALUE", help=f"one of: {names}")
    fleet.add_argument("--fallback-replicas", type=int, metavar="N", help="a pool to spill or degrade to")
    fleet.add_argument("--fallback-speed", type=float, metavar="X", help="above 1 for a smaller model (default 1)")
    questions = parser.add_argument_group("other questions")
    other = questions.add_mutually_exclusive_group()
    other.add_argument("--capacity", action="store_true", help="find the fewest replicas that meet the SLO")
    other.add_argument("--scenario", metavar="NAME|FILE", help="run an experiment")
    other.add_argument("--list-scenarios", action="store_true", help="list the experiments that ship")
    other.add_argument("--print-scenario", metavar="NAME", help="print one, to edit")
    questions.add_argument(
        "--price-per-hour", type=float, help="of one replica, for --capacity (default: the target's)"
    )
    flags.add_load(parser)
    parser.set_defaults(default_of=parser.get_default)
