"""The commands. Nothing here needs Django, so --help is instant."""

import argparse
from typing import Any

from console.accounts.roles import ROLE_NAMES
from console.cli import flags
from console.cli.alert_commands import add_alerts, add_receivers
from console.cli.flags import add_command
from console.cli.gateway_commands import add_gateway, add_shift
from console.cli.monitor_commands import add_monitor
from console.cli.rollout_commands import add_rollout, add_serving_actions
from console.cli.schedule_commands import add_schedule
from console.cli.settings_commands import add_settings
from console.cli.token_commands import add_token
from tuner.goals import GOALS
from tuner.plan import DEFAULT_BUDGET_S, ClimbSettings
from tuner.policies.settings import LENGTHS, Policies
from tuner.searches import DEFAULT_STRATEGY, STRATEGIES

Parser = argparse.ArgumentParser


def add_commands(commands: Any) -> None:
    for add in (
        _add_up,
        _add_worker,
        _add_beat,
        _add_bench,
        _add_sweep,
        _add_tune,
        add_rollout,
        add_gateway,
        add_shift,
        add_monitor,
        add_schedule,
        add_alerts,
        add_receivers,
        add_settings,
        _add_simulate,
        _add_workload,
        _add_target,
    ):
        add(commands)
    for add in (_add_runs, _add_compare, _add_factsheet, _add_export, _add_import, _add_user, _add_login_link):
        add(commands)
    for add in (add_token, _add_web, _add_backup, _add_restore, _add_expire, _add_adopt_key):
        add(commands)


def _add_up(commands: Any) -> None:
    parser = add_command(
        commands, "up", "up:up", "start the console: web server, worker and beat", "tailtuner up --port 8080"
    )
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=8000)


def _add_worker(commands: Any) -> None:
    summary = "run a fleet's jobs"
    parser = add_command(
        commands, "worker", "workers:worker", summary, "tailtuner worker --queue default --queue rack-4"
    )
    parser.add_argument("--queue", action="append", metavar="NAME", help="default: default")
    parser.add_argument("--concurrency", type=int, default=16, metavar="N", help="jobs at a time (default 16)")
    parser.add_argument("--check", action="store_true", help="exit 0 if a worker on this host is alive")


def _add_beat(commands: Any) -> None:
    summary = "run a fleet's periodic work, such as recovering jobs whose worker has gone"
    parser = add_command(commands, "beat", "workers:beat", summary, "tailtuner beat")
    parser.add_argument("--check", action="store_true", help="exit 0 if it has lately done that work on this host")


def _add_web(commands: Any) -> None:
    parser = add_command(commands, "web", "web:web", "run a fleet's web server", "tailtuner web --host 0.0.0.0")
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=8000)


def _add_backup(commands: Any) -> None:
    summary = "write everything in the database to a file"
    parser = add_command(commands, "backup", "backups:backup", summary, "tailtuner backup tailtuner.backup")
    parser.add_argument("file", metavar="FILE", help="- for standard output")


def _add_restore(commands: Any) -> None:
    summary = "load a backup, into SQLite or PostgreSQL"
    parser = add_command(commands, "restore", "backups:restore", summary, "tailtuner restore tailtuner.backup")
    parser.add_argument("file", metavar="FILE", help="- for standard input")
    parser.add_argument("--replace", action="store_true", help="delete everything that the database holds now")
    parser.add_argument("--ignore-key", action="store_true", help="go on although the credentials cannot be read")


def _add_expire(commands: Any) -> None:
    summary = "delete the events and records that are older than their settings allow"
    example = "TAILTUNER_KEEP_RECORDS_DAYS=90 tailtuner expire --dry-run"
    parser = add_command(commands, "expire", "expire:expire_now", summary, example)
    parser.add_argument("--dry-run", action="store_true", help="only count what is due")
    flags.add_json(parser)


def _add_adopt_key(commands: Any) -> None:
    summary = "make this secret key the fleet's, after the old one was lost or retired"
    add_command(commands, "adopt-key", "backups:adopt_key", summary, "TAILTUNER_SECRET_KEY=... tailtuner adopt-key")


def _add_user(commands: Any) -> None:
    actions = add_command(commands, "user", "", "manage users").add_subparsers(required=True, metavar="ACTION")
    add = add_command(
        actions,
        "add",
        "users:add",
        "add a user, with a password from TAILTUNER_PASSWORD, a prompt or standard input",
        "tailtuner user add NAME --role operator",
        "tailtuner user add admin --role admin --if-missing < password.txt",
    )
    role = add_command(actions, "role", "users:role", "change a user's role", "tailtuner user role NAME admin")
    password = add_command(
        actions,
        "password",
        "users:password",
        "set a user's password, given as for add",
        "tailtuner user password admin",
    )
    disable = add_command(actions, "disable", "users:set_active", "keep a user out", "tailtuner user disable intern")
    enable = add_command(actions, "enable", "users:set_active", "let a user in again", "tailtuner user enable intern")
    remove = add_command(actions, "remove", "users:remove", "delete a user", "tailtuner user remove intern")
    for parser in (add, role, password, disable, enable, remove):
        parser.add_argument("name")
    for parser in (add, password):
        parser.add_argument("--no-password", action="store_true", help="for single sign-on or login links")
    add.add_argument("--role", choices=ROLE_NAMES, default="viewer", help="default: viewer")
    add.add_argument("--if-missing", action="store_true", help="leave a user of that name as it is, and exit 0")
    role.add_argument("role", choices=ROLE_NAMES)
    disable.set_defaults(is_active=False)
    enable.set_defaults(is_active=True)
    flags.add_json(add_command(actions, "list", "users:listing", "list the users", "tailtuner user list --json"))


def _add_login_link(commands: Any) -> None:
    parser = add_command(
        commands, "login-link", "up:login_link", "print a link that logs in once", "tailtuner login-link"
    )
    parser.add_argument("username", nargs="?", help="default: the first admin")
    parser.add_argument("--console", default="http://127.0.0.1:8000", metavar="URL")


def _add_bench(commands: Any) -> None:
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
    flags.add_server(parser)
    flags.add_idle(parser)
    flags.add_load(parser)
    parser.add_argument("--workers", type=int, default=1, metavar="N", help="spread the load over N running workers")
    gate = parser.add_argument_group("in a pipeline")
    gate.add_argument(
        "--baseline", type=int, metavar="RUN", help="exit 99 if it is worse than that run beyond the noise"
    )
    gate.add_argument("--junit", metavar="FILE", help="write JUnit XML, with a test for each objective")
    gate.add_argument("--markdown", metavar="FILE", help="append a summary for a pull request")


def _add_tune(commands: Any) -> None:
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


def _add_simulate(commands: Any) -> None:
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


def _add_target(commands: Any) -> None:
    actions = add_command(commands, "target", "", "store, list and stop targets").add_subparsers(
        required=True, metavar="ACTION"
    )
    add = add_command(
        actions,
        "add",
        "targets:add",
        "store a target",
        "tailtuner target add prod --url http://gpu-host:8000 --gpu-model H100 --gpu-count 2 --price-per-hour 5.6",
        "tailtuner target add staging --launch 'vllm serve MODEL' --set max_num_seqs=64",
    )
    add.add_argument("name")
    flags.add_server(add, stored=False)
    flags.add_idle(add)
    add.add_argument("--gpu-model", default="")
    add.add_argument("--gpu-count", type=int)
    add.add_argument("--queue", default="", help="of the workers that run its jobs (default: default)")
    add.add_argument("--gpu-set", default="", help="targets that give the same name take turns")
    add.add_argument("--serve-at", default="", metavar="HOST:PORT", help="after a rollout (default: on loopback)")
    notes = add.add_argument_group("for factsheets")
    notes.add_argument("--model-revision", default="", metavar="TEXT", help="such as the commit of the weights")
    notes.add_argument("--intended-use", default="", metavar="TEXT", help="what this deployment is for")
    notes.add_argument("--limits", default="", metavar="TEXT", help="what it should not be relied on for")
    flags.add_json(add)
    flags.add_json(add_command(actions, "list", "targets:listing", "list the targets", "tailtuner target list --json"))
    add_serving_actions(actions)


def _add_runs(commands: Any) -> None:
    parser = add_command(commands, "runs", "runs:listing", "list runs, newest first", "tailtuner runs --limit 5")
    parser.add_argument("--limit", type=int, help="default: 30, or all with --json")
    flags.add_json(parser)


def _add_sweep(commands: Any) -> None:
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


def _add_workload(commands: Any) -> None:
    parser = add_command(
        commands,
        "workload",
        "workload:show",
        "show the rate, burstiness and lengths in a trace or a file of prompts",
        "tailtuner workload trace.csv.gz",
    )
    parser.add_argument("file")
    flags.add_reading(parser)
    flags.add_json(parser)


def _add_compare(commands: Any) -> None:
    parser = add_command(
        commands, "compare", "runs:compare", "put runs side by side, each against the first", "tailtuner compare 1 2"
    )
    parser.add_argument("runs", nargs="+", type=int, metavar="RUN")
    flags.add_json(parser)


def _add_factsheet(commands: Any) -> None:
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
    parser.add_argument("--from", dest="start", type=flags.day, metavar="DATE", help="default: 30 days before --to")
    parser.add_argument("--to", dest="end", type=flags.day, metavar="DATE", help="in UTC, included (default: today)")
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


def _add_export(commands: Any) -> None:
    parser = add_command(
        commands, "export", "runs:export", "write a run's records, one a request", "tailtuner export 1 --output run.csv"
    )
    parser.add_argument("run", type=int)
    parser.add_argument("--format", choices=["csv", "jsonl"], help="default: by the file's ending, or else csv")
    parser.add_argument("--output", metavar="FILE", help="default: standard output")
    parser.add_argument("--with-warmup", action="store_true", help="also the requests that the figures leave out")


def _add_import(commands: Any) -> None:
    parser = add_command(
        commands,
        "import",
        "runs:import_file",
        "store runs from a records file, or from vllm bench serve --save-result --save-detailed",
        "tailtuner import result.json --slo 'e2e:p99<=2s'",
    )
    parser.add_argument("file")
    flags.add_slo(parser)
    flags.add_reading(parser)
    flags.add_json(parser)
