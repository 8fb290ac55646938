"""The flags of the commands that run a console, and look after its database."""

from typing import Any

from console.cli.flags import add_json
from console.cli.flags import add_command


def add_up(commands: Any) -> None:
    parser = add_command(
        commands, "up", "services:up", "start the console: web server, worker and beat", "tailtuner up --port 8080"
    )
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=8000)


def add_web(commands: Any) -> None:
    parser = add_command(commands, "web", "services:web", "run a fleet's web server", "tailtuner web --host 0.0.0.0")
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=8000)


def add_worker(commands: Any) -> None:
    summary = "run a fleet's jobs"
    parser = add_command(
        commands, "worker", "services:worker", summary, "tailtuner worker --queue default --queue rack-4"
    )
    parser.add_argument("--queue", action="append", metavar="NAME", help="default: default")
    parser.add_argument("--concurrency", type=int, default=16, metavar="N", help="jobs at a time (default 16)")
    parser.add_argument("--check", action="store_true", help="exit 0 if a worker on this host is alive")


def add_beat(commands: Any) -> None:
    summary = "run a fleet's periodic work, such as recovering jobs whose worker has gone"
    parser = add_command(commands, "beat", "services:beat", summary, "tailtuner beat")
    parser.add_argument("--check", action="store_true", help="exit 0 if it has lately done that work on this host")


def add_backup(commands: Any) -> None:
    summary = "write everything in the database to a file"
    parser = add_command(commands, "backup", "maintenance:backup", summary, "tailtuner backup tailtuner.backup")
    parser.add_argument("file", metavar="FILE", help="- for standard output")


def add_restore(commands: Any) -> None:
    summary = "load a backup, into SQLite or PostgreSQL"
    parser = add_command(commands, "restore", "maintenance:restore", summary, "tailtuner restore tailtuner.backup")
    parser.add_argument("file", metavar="FILE", help="- for standard input")
    parser.add_argument("--replace", action="store_true", help="delete everything that the database holds now")
    parser.add_argument("--ignore-key", action="store_true", help="go on although the credentials cannot be read")


def add_expire(commands: Any) -> None:
    summary = "delete the events and records that are older than their settings allow"
    example = "TAILTUNER_KEEP_RECORDS_DAYS=90 tailtuner expire --dry-run"
    parser = add_command(commands, "expire", "maintenance:expire_now", summary, example)
    parser.add_argument("--dry-run", action="store_true", help="only count what is due")
    add_json(parser)


def add_adopt_key(commands: Any) -> None:
    summary = "make this secret key the fleet's, after the old one was lost or retired"
    add_command(commands, "adopt-key", "maintenance:adopt_key", summary, "TAILTUNER_SECRET_KEY=... tailtuner adopt-key")
