"""The flags of `tailtuner factsheet`."""

from typing import Any

from console.cli.flags import day
from console.cli.flags import add_command


def add_factsheet(commands: Any) -> None:
    parser = add_command(
        commands,
        "factsheet",
        "factsheet:factsheet",
        "write the AI factsheet of a run, a study, or a target over a period",
        "tailtuner factsheet 1 --format pdf --output factsheet.pdf",
        "# Before and after, with carbon and cost, frozen as a numbered version",
        "tailtuner factsheet --study 1 --grid-intensity 380 --pue 1.2 --price-per-hour 2.8 --publish --output a.html",
        "tailtuner factsheet --target prod --from 2026-11-01 --to 2026-11-30 --format md",
    )
    which = parser.add_mutually_exclusive_group(required=True)
    which.add_argument("run", nargs="?", type=int, metavar="RUN")
    which.add_argument("--study", type=int)
    which.add_argument("--target", metavar="NAME")
    which.add_argument("--published", type=int, metavar="FACTSHEET", help="one that was published earlier")
    parser.add_argument("--from", dest="start", type=day, metavar="DATE", help="default: 30 days before --to")
    parser.add_argument("--to", dest="end", type=day, metavar="DATE", help="in UTC, included (default: today)")
    parser.add_argument("--format", choices=["html", "pdf", "json", "md"], help="default: by the file's ending, or md")
    parser.add_argument("--output", metavar="FILE", help="default: standard output")
    parser.add_argument("--paper", choices=["a4", "letter"], default="a4", type=str.lower)
    parser.add_argument("--publish", action="store_true", help="also freeze it as the target's next version")
    inputs = parser.add_argument_group("notes and inputs", "Each defaults to the target's own.")
    for flag in ("--model-revision", "--intended-use", "--limits"):
        inputs.add_argument(flag, metavar="TEXT")
    inputs.add_argument("--price-per-hour", type=float)
    inputs.add_argument("--grid-intensity", dest="grid_g_per_kwh", type=float, metavar="G_PER_KWH")
    inputs.add_argument("--pue", type=float)
