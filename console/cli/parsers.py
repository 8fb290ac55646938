"""The commands and their flags. Nothing here needs Django, so --help is instant."""

import argparse
from typing import Any

from benchmarks.errors import BadInput
from benchmarks.units import parse_duration_s
from benchmarks.workloads.spec import APIS, ARRIVALS, DEFAULT_TIMEOUT_S
from tuner.plan import DEFAULT_BUDGET_S, ClimbSettings
from tuner.searches import DEFAULT_STRATEGY, STRATEGIES

Parser = argparse.ArgumentParser


def add_commands(commands: Any) -> None:
    for add in (_add_up, _add_bench, _add_tune, _add_target, _add_runs, _add_login_link):
        add(commands)


def _command(commands: Any, name: str, handler: str, summary: str, *examples: str) -> Parser:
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


def _duration(text: str) -> float:
    try:
        return parse_duration_s(text)
    except BadInput as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _add_up(commands: Any) -> None:
    parser = _command(
        commands, "up", "up:up", "start the console: web server, worker and beat", "tailtuner up --port 8080"
    )
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=8000)


def _add_login_link(commands: Any) -> None:
    parser = _command(commands, "login-link", "up:login_link", "print a link that logs in once", "tailtuner login-link")
    parser.add_argument("username", nargs="?", help="default: the first admin")
    parser.add_argument("--console", default="http://127.0.0.1:8000", metavar="URL")


def _add_bench(commands: Any) -> None:
    parser = _command(
        commands,
        "bench",
        "bench:bench",
        "measure one setting",
        "# 8 users for 30 seconds",
        "tailtuner bench --url http://localhost:8001 --concurrency 8",
        "# Gate a deploy: exit status 99 if the SLO is missed at 20 req/s",
        "tailtuner bench --url http://localhost:8001 --rate 20 --duration 2m --slo 'e2e:p99<=2s' --json",
    )
    _add_server(parser)
    _add_load(parser)


def _add_tune(commands: Any) -> None:
    parser = _command(
        commands,
        "tune",
        "tune:tune",
        "find the settings with the most goodput within an SLO",
        "# With no GPU, on the simulated server",
        "tailtuner tune --launch 'tailtuner-emulator serve demo' --slo 'e2e:p99<=1s' --duration 5 --budget 2m",
        "# Choose the knobs and the baseline",
        "tailtuner tune --launch 'vllm serve MODEL' --slo 'e2e:p99<=3s' \\",
        "    --knob concurrency=2..64 --knob max_num_seqs=8,16,32 --start max_num_seqs=8",
    )
    _add_server(parser)
    _add_load(parser)
    search = parser.add_argument_group("search")
    search.add_argument("--knob", action="append", default=[], metavar="NAME=LOW..HIGH|NAME=A,B,C")
    search.add_argument("--start", action="append", default=[], metavar="NAME=VALUE", help="the baseline")
    search.add_argument("--strategy", choices=STRATEGIES, default=DEFAULT_STRATEGY)
    search.add_argument("--budget", type=_duration, default=DEFAULT_BUDGET_S, help="for the whole study (default 15m)")
    search.add_argument("--step", action="append", default=[], metavar="NAME=SIZE", help="of hill-climb")
    search.add_argument("--rounds", type=int, default=ClimbSettings().rounds, help="of hill-climb (default 8)")


def _add_target(commands: Any) -> None:
    actions = _command(commands, "target", "", "store and list targets").add_subparsers(required=True, metavar="ACTION")
    add = _command(
        actions,
        "add",
        "targets:add",
        "store a target",
        "tailtuner target add prod --url http://gpu-host:8000 --gpu-model H100 --gpu-count 2 --price-per-hour 5.6",
        "tailtuner target add staging --launch 'vllm serve MODEL' --set max_num_seqs=64",
    )
    add.add_argument("name")
    _add_server(add, stored=False)
    add.add_argument("--gpu-model", default="")
    add.add_argument("--gpu-count", type=int)
    add.add_argument("--price-per-hour", type=float, help="for all of its GPUs together")
    add.add_argument("--gpu-set", default="", help="targets that give the same name take turns")
    _add_json(add)
    _add_json(_command(actions, "list", "targets:listing", "list the targets", "tailtuner target list --json"))


def _add_runs(commands: Any) -> None:
    parser = _command(commands, "runs", "runs:listing", "list runs, newest first", "tailtuner runs --limit 5")
    parser.add_argument("--limit", type=int, help="default: 30, or all with --json")
    _add_json(parser)


def _add_json(parser: Parser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON object and nothing else")


def _add_server(parser: Parser, *, stored: bool = True) -> None:
    server = parser.add_argument_group("server")
    which = server.add_mutually_exclusive_group()
    which.add_argument("--url", help="a running OpenAI-compatible server")
    which.add_argument("--launch", metavar="COMMAND", help="start the server with this command; no shell runs it")
    if stored:
        which.add_argument("--target", metavar="NAME", help="a stored target")
    server.add_argument("--engine", default="vllm")
    server.add_argument("--set", action="append", default=[], metavar="NAME=VALUE", help="an engine knob")
    server.add_argument("--model", help="default: the first that the server lists")
    server.add_argument("--api-key", help="safer in the variable TAILTUNER_API_KEY")
    server.add_argument("--header", action="append", default=[], metavar="'NAME: VALUE'")
    server.add_argument("--ca-cert", metavar="FILE", help="the PEM certificate of a private CA")
    server.add_argument("--start-timeout", type=_duration, help="for a launched server (default 15m)")


def _add_load(parser: Parser) -> None:
    parser.add_argument("--slo", action="append", default=[], metavar="SPEC", help="e2e:p99<=1.2s, or a stored SLO")
    _add_json(parser)
    load = parser.add_argument_group("load")
    load.add_argument("--concurrency", type=int, metavar="N", help="closed loop with N users")
    load.add_argument("--rate", type=float, metavar="R", help="open arrivals, in req/s")
    load.add_argument("--arrivals", choices=ARRIVALS, default="poisson")
    load.add_argument("--burstiness", type=float, default=0.25, help="of gamma: 1 is Poisson, less is burstier")
    load.add_argument("--duration", type=_duration, help="after the warm-up (default 30 s)")
    load.add_argument("--requests", type=int, metavar="N", help="measure N requests instead")
    load.add_argument("--warmup", type=_duration, help="left out of the figures (default 5 s; 10 s in hill-climb)")
    load.add_argument("--max-in-flight", type=int, metavar="N", help="further requests wait; none is dropped")
    load.add_argument("--timeout", type=_duration, default=DEFAULT_TIMEOUT_S, help="for one request (default 600 s)")
    load.add_argument("--processes", type=int, metavar="N", help="load processes (default: as the load needs)")
    load.add_argument("--seed", type=int, help="repeats arrivals and lengths; prompt text is always fresh")
    workload = parser.add_argument_group("workload")
    workload.add_argument("--workload", metavar="NAME", help="a stored workload")
    workload.add_argument("--prompt-tokens", metavar="N", help="256, 64..512 or lognormal:MEDIAN,LONGEST (default 128)")
    workload.add_argument("--output-tokens", metavar="N", help="the same forms (default 64)")
    workload.add_argument("--shared-prefix-tokens", type=int, metavar="N", help="the start that all prompts share")
    workload.add_argument("--api", choices=APIS, help="default: chat")
