"""The flags of the commands that list, compare, export and import runs."""

from typing import Any

from console.cli.flags import add_reading, add_json, add_slo
from console.cli.flags import add_command


def add_runs(commands: Any) -> None:
    parser = add_command(commands, "runs", "runs:listing", "list runs, newest first", "tailtuner runs --limit 5")
    parser.add_argument("--limit", type=int, help="default: 30, or all with --json")
    add_json(parser)


def add_compare(commands: Any) -> None:
    parser = add_command(
        commands, "compare", "runs:compare", "put runs side by side, each against the first", "tailtuner compare 1 2"
    )
    parser.add_argument("runs", nargs="+", type=int, metavar="RUN")
    add_json(parser)


def add_export(commands: Any) -> None:
    parser = add_command(
        commands, "export", "runs:export", "write a run's records, one a request", "tailtuner export 1 --output run.csv"
    )
    parser.add_argument("run", type=int)
    parser.add_argument("--format", choices=["csv", "jsonl"], help="default: by the file's ending, or else csv")
    parser.add_argument("--output", metavar="FILE", help="default: standard output")
    parser.add_argument("--with-warmup", action="store_true", help="also the warm-up, so that it imports whole")


def add_import(commands: Any) -> None:
    parser = add_command(
        commands,
        "import",
        "runs:import_file",
        "store runs from a records file, or from vllm bench serve --save-result --save-detailed",
        "tailtuner import result.json --slo 'e2e:p99<=2s'",
    )
    parser.add_argument("file")
    add_slo(parser)
    add_reading(parser)
    add_json(parser)
