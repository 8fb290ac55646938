"""Flags that several commands share."""

import argparse
from datetime import date
from typing import Any, Literal

from benchmarks.engines.catalog import ENGINES
from benchmarks.errors import BadInput
from benchmarks.files.options import DATE_ORDERS, DECIMALS, TIME_UNITS
from benchmarks.units import parse_duration_s
from benchmarks.workloads.presets import PRESETS
from benchmarks.workloads.spec import APIS, ARRIVALS, DEFAULT_TIMEOUT_S
from console.cli.launcher_flags import add_launchers

Parser = argparse.ArgumentParser


def duration(text: str) -> float:
    try:
        return parse_duration_s(text)
    except BadInput as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def day(text: str) -> date:
    try:
        return date.fromisoformat(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a date. Write it as 2026-11-30.") from None


def records_format(options: argparse.Namespace) -> Literal["csv", "jsonl"]:
    return options.format or ("jsonl" if (options.output or "").endswith((".jsonl", ".ndjson")) else "csv")


def add_command(commands: Any, name: str, handler: str, summary: str, *examples: str) -> Parser:
    parser = commands.add_parser(
        name,
        help=summary,
        description=summary[0].upper() + summary[1:] + ".",
        epilog="examples:\n" + "\n".join(f"  {line}" for line in examples) if examples else None,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.set_defaults(handler=handler)
    return parser


def add_actions(commands: Any, name: str, summary: str) -> Any:
    """A command such as `user`, to which `add_command` then adds `add`, `list` and the like."""
    return add_command(commands, name, "", summary).add_subparsers(required=True, metavar="ACTION")


def add_json(parser: Parser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON object and nothing else")


def add_server(parser: Parser, *, stored: bool = True) -> None:
    server = parser.add_argument_group("server")
    which = server.add_mutually_exclusive_group()
    which.add_argument("--url", help="a running OpenAI-compatible server")
    which.add_argument("--launch", metavar="COMMAND", help="start the server with this command; no shell runs it")
    if stored:
        which.add_argument("--target", metavar="NAME", help="a stored target")
    server.add_argument("--engine", default="vllm", help=f"one of: {', '.join(ENGINES)} (default vllm)")
    server.add_argument("--set", action="append", default=[], metavar="NAME=VALUE", help="an engine knob")
    server.add_argument("--model", help="default: the first that the server lists")
    server.add_argument("--api-key", help="safer in the variable TAILTUNER_API_KEY")
    server.add_argument("--header", action="append", default=[], metavar="'NAME: VALUE'")
    server.add_argument("--ca-cert", metavar="FILE", help="the PEM certificate of a private CA")
    server.add_argument("--declare", action="append", default=[], metavar="NAME=--FLAG|NAME=env:VAR", help="a new knob")
    server.add_argument("--power-url", metavar="URL", help="dcgm-exporter, Triton's metrics, or nvml for this machine")
    server.add_argument("--power-gpus", metavar="A,B", help="UUIDs or indexes on that meter (default: all)")
    server.add_argument("--price-per-hour", type=float, help="for all of the server's GPUs together")
    server.add_argument(
        "--grid-intensity", dest="grid_g_per_kwh", type=float, metavar="G", help="g CO2e per kWh, for a carbon figure"
    )
    server.add_argument("--pue", type=float, help="the building's power over its computers', such as 1.2")
    server.add_argument("--allow-restart", action="store_true", help="restart the target even if it is serving")
    server.add_argument("--start-timeout", type=duration, help="for a launched server (default 15m)")
    add_launchers(parser)


def add_idle(parser: Parser) -> None:
    parser.add_argument("--idle", type=duration, metavar="TIME", help="meter idle power in a pause after the load: 10s")


def add_load(parser: Parser, *, series: bool = False) -> None:
    add_slo(parser)
    add_json(parser)
    load = parser.add_argument_group("load")
    if series:
        load.add_argument("--concurrency", dest="concurrencies", metavar="A,B,C|LOW..HIGH", help="closed loops")
        load.add_argument("--rate", dest="rates", metavar="A,B,C|LOW..HIGH", help="open arrivals, in req/s")
        load.add_argument("--points", type=int, default=8, help="how many loads to take from a range (default 8)")
        parser.set_defaults(concurrency=None, rate=None)
    else:
        load.add_argument("--concurrency", type=int, metavar="N", help="closed loop with N users")
        load.add_argument("--rate", type=float, metavar="R", help="open arrivals, in req/s")
    load.add_argument("--arrivals", choices=ARRIVALS, default="poisson")
    load.add_argument("--burstiness", type=float, default=0.25, help="of gamma: 1 is Poisson, less is burstier")
    load.add_argument("--duration", type=duration, help="after the warm-up (default 30 s)")
    load.add_argument("--requests", type=int, metavar="N", help="measure N requests instead")
    load.add_argument(
        "--warmup", type=duration, help="left out of the figures (default 5 s; hill-climb 10 s; auto chooses)"
    )
    load.add_argument("--max-in-flight", type=int, metavar="N", help="further requests wait; none is dropped")
    load.add_argument("--timeout", type=duration, default=DEFAULT_TIMEOUT_S, help="for one request (default 600 s)")
    load.add_argument("--processes", type=int, metavar="N", help="load processes (default: as the load needs)")
    load.add_argument("--seed", type=int, help="repeats arrivals and lengths; prompt text is always fresh")
    workload = parser.add_argument_group("workload")
    workload.add_argument("--workload", metavar="NAME", help="a stored workload")
    workload.add_argument("--prompt-tokens", metavar="N", help="256, 64..512 or lognormal:MEDIAN,LONGEST (default 128)")
    workload.add_argument("--output-tokens", metavar="N", help="the same forms (default 64)")
    workload.add_argument("--shared-prefix-tokens", type=int, metavar="N", help="the start that all prompts share")
    workload.add_argument("--api", choices=APIS, help="default: chat")
    workload.add_argument("--preset", choices=PRESETS, help="typical lengths for a kind of traffic")
    workload.add_argument("--prompts", metavar="FILE", help="your own prompts, as JSON Lines or one a line")
    workload.add_argument("--clip-to-context", action="store_true", help="shorten requests that would not fit")
    trace = parser.add_argument_group("trace", "With --concurrency or --rate, a trace gives only the lengths.")
    trace.add_argument("--trace", metavar="FILE", help="replay a table of times and token counts")
    trace.add_argument("--speed", type=float, default=1.0, metavar="X")
    trace.add_argument("--from", dest="trace_from", type=duration, default=0.0, help="counted from its first request")
    trace.add_argument("--to", dest="trace_to", type=duration)
    add_reading(parser)


def add_slo(parser: Parser) -> None:
    parser.add_argument("--slo", action="append", default=[], metavar="SPEC", help="e2e:p99<=1.2s, or a stored SLO")


def add_reading(parser: Parser) -> None:
    reading = parser.add_argument_group("reading a file", "Needed only when a file is ambiguous, which is then said.")
    reading.add_argument("--time-unit", choices=TIME_UNITS)
    reading.add_argument("--date-order", choices=DATE_ORDERS)
    reading.add_argument("--decimal", choices=DECIMALS, metavar="{. or ,}")
