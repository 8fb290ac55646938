"""The flags of `tailtuner bench`."""

from console.runs.requests import BenchmarkRequest
from typing import Any

from console.cli.flags import add_load, add_server
from console.cli.flags import add_command


def add_bench(commands: Any) -> None:
    parser = add_command(
        commands,
        "bench",
        "bench:bench",
        "measure one setting",
        "# 8 users for 30 seconds",
        "tailtuner bench --url http://localhost:8001 --concurrency 8",
        "# Gate a deploy: exit status 99 if the SLO is missed at 20 req/s",
        "tailtuner bench --url http://localhost:8001 --rate 20 --duration 2m --slo 'e2e:p99<=2s' --json",
        "# Replay ten minutes of a trace at twice its speed",
        "tailtuner bench --url http://localhost:8001 --trace trace.csv --from 1h --to 70m --speed 2",
        "# Energy, idle power and carbon, from the GPUs of this machine",
        "tailtuner bench --url http://localhost:8001 --rate 20 --power-url nvml --idle 10s --grid-intensity 380",
    )
    add_server(parser, BenchmarkRequest)
    add_load(parser, BenchmarkRequest)
    gate = parser.add_argument_group("in a pipeline")
    gate.add_argument(
        "--baseline", type=int, metavar="RUN", help="exit 99 if it is worse than that run beyond the noise"
    )
    gate.add_argument("--junit", metavar="FILE", help="write JUnit XML, with a test for each objective")
    gate.add_argument("--markdown", metavar="FILE", help="append a summary for a pull request")
