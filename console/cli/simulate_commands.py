"""The flags of `tailtuner simulate`."""

from console.whatif.requests import SimulationRequest
from typing import Any

from console.cli.flags import add_load, add_flags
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
    add_flags(engine.add_mutually_exclusive_group(), SimulationRequest, "which engine")
    add_flags(engine, SimulationRequest, "engine")
    add_flags(parser.add_argument_group("replicas and policies"), SimulationRequest, "fleet", "fallback")
    questions = parser.add_argument_group("other questions")
    add_flags(other := questions.add_mutually_exclusive_group(), SimulationRequest, "which question")
    other.add_argument("--list-scenarios", action="store_true", help="list the experiments that ship")
    other.add_argument("--print-scenario", metavar="NAME", help="print one, to edit")
    add_flags(questions, SimulationRequest, "question")
    add_load(parser, SimulationRequest)
