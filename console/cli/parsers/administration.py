"""The flags of the commands that run a console, and look after its settings, users and database."""

from console.accounts.roles import ROLE_NAMES
from console.cli.parsers.flags import Commands, add_json


def add_settings(commands: Commands) -> None:
    summary = "keep targets, SLOs, workloads, gateways, schedules and alert rules in a YAML file"
    actions = commands.add_actions("settings", summary)
    export = actions.add("export", "settings_file:export", "write the stored settings as YAML, with no secrets")
    export.examples("tailtuner settings export > tailtuner.yaml")
    export.add_argument("--output", metavar="FILE", help="the file to write (default standard output)")
    load = actions.add("load", "settings_file:load", "make the stored settings match a file: all of it, or none")
    load.examples("tailtuner settings load tailtuner.yaml --dry-run", "tailtuner settings load tailtuner.yaml")
    load.add_argument("file", metavar="FILE", help="the settings file, or - for standard input")
    load.add_argument("--dry-run", action="store_true", help="show the difference, and change nothing")
    load.add_argument(
        "--prune", action="store_true", help="also remove stored entries that the file's sections leave out"
    )
    add_json(load)


def add_plugin(commands: Commands) -> None:
    parser = commands.add("plugin", "plugin:write", "write the vLLM plug-in for live knobs into a folder")
    parser.examples("tailtuner plugin /opt/tailtuner-live").add_argument(
        "folder", metavar="FOLDER", help="where to write it"
    )


def add_users(commands: Commands) -> None:
    actions = commands.add_actions("user", "manage users")
    summary = "add a user, with a password from TAILTUNER_PASSWORD, a prompt or standard input"
    add = actions.add("add", "users:add", summary).examples(
        "tailtuner user add NAME --role operator", "tailtuner user add admin --role admin --if-missing < password.txt"
    )
    role = actions.add("role", "users:role", "change a user's role").examples("tailtuner user role NAME admin")
    password = actions.add(
        "password", "users:password", "set a user's password, from TAILTUNER_PASSWORD, a prompt or standard input"
    )
    password.examples("tailtuner user password admin")
    disable = actions.add("disable", "users:set_active", "stop a user from logging in").examples(
        "tailtuner user disable intern"
    )
    enable = actions.add("enable", "users:set_active", "let a disabled user log in again").examples(
        "tailtuner user enable intern"
    )
    remove = actions.add("remove", "users:remove", "delete a user").examples("tailtuner user remove intern")
    for parser in (add, role, password, disable, enable, remove):
        parser.add_argument("name", help="the user's name")
    for parser in (add, password):
        parser.add_argument(
            "--no-password", action="store_true", help="give the user no password, for single sign-on or login links"
        )
    add.add_argument("--role", choices=ROLE_NAMES, default="viewer", help="what the user may do (default viewer)")
    add.add_argument(
        "--if-missing", action="store_true", help="if a user has that name already, change nothing and exit 0"
    )
    role.add_argument("role", choices=ROLE_NAMES, help="the new role")
    disable.set_defaults(is_active=False)
    enable.set_defaults(is_active=True)
    add_json(actions.add("list", "users:listing", "list the users").examples("tailtuner user list --json"))

    parser = commands.add("login-link", "users:login_link", "print a link that logs in once")
    parser.examples("tailtuner login-link")
    parser.add_argument("username", nargs="?", help="whom it logs in (default: the first admin)")
    parser.add_argument("--console", metavar="URL", help="the console's address (default where it last started)")


def add_token(commands: Commands) -> None:
    summary = "manage tokens for the API and the remote command line"
    actions = commands.add_actions("token", summary)
    add = actions.add("add", "users:add_token", "make a token and print it; it is never shown again")
    add.examples("TAILTUNER_TOKEN=$(tailtuner token add ci --user deploy --role operator --days 30)")
    add.add_argument("name", help="a name that says what it is for")
    add.add_argument("--user", help="whom it acts as (default: the first admin)")
    add.add_argument("--role", choices=ROLE_NAMES, help="the most that it may do (default: the user's role)")
    add.add_argument("--days", type=float, default=90, help="days until it expires (default 90)")
    listing = actions.add("list", "users:list_tokens", "list the tokens").examples("tailtuner token list --json")
    revoke = actions.add("revoke", "users:revoke_token", "revoke a token at once").examples("tailtuner token revoke 3")
    revoke.add_argument("token", type=int, metavar="TOKEN", help="the token's number")
    for parser in (add, listing, revoke):
        add_json(parser)


def add_up(commands: Commands) -> None:
    parser = commands.add("up", "services:up", "start the console: web server, worker and beat")
    parser.examples("tailtuner up --port 8080")
    parser.add_argument("--host", default="127.0.0.1", help="the address to listen on (default 127.0.0.1)")
    parser.add_argument("--port", type=int, default=8000, help="the port to listen on (default 8000)")


def add_team_services(commands: Commands) -> None:
    web = commands.add("web", "services:web", "run the web server of a team installation").examples(
        "tailtuner web --host 0.0.0.0"
    )
    web.add_argument("--host", default="127.0.0.1", help="the address to listen on (default 127.0.0.1)")
    web.add_argument("--port", type=int, default=8000, help="the port to listen on (default 8000)")

    example = "tailtuner worker --queue default --queue rack-4"
    worker = commands.add("worker", "services:worker", "run the jobs of a team installation").examples(example)
    worker.add_argument(
        "--queue", action="append", metavar="NAME", help="a queue to take jobs from (default: the one named default)"
    )
    worker.add_argument(
        "--concurrency", type=int, default=16, metavar="N", help="how many jobs to run at a time (default 16)"
    )
    worker.add_argument("--check", action="store_true", help="exit 0 if a worker on this host is alive")

    summary = "run a team installation's periodic work, such as recovering jobs whose worker has gone"
    beat = commands.add("beat", "services:beat", summary).examples("tailtuner beat")
    beat.add_argument("--check", action="store_true", help="exit 0 if a beat on this host is alive")


def add_maintenance(commands: Commands) -> None:
    summary = "write everything in the database to a file"
    backup = commands.add("backup", "maintenance:backup", summary).examples("tailtuner backup tailtuner.backup")
    backup.add_argument("file", metavar="FILE", help="the file to write, or - for standard output")

    summary = "load a backup, into SQLite or PostgreSQL"
    restore = commands.add("restore", "maintenance:restore", summary).examples("tailtuner restore tailtuner.backup")
    restore.add_argument("file", metavar="FILE", help="the backup, or - for standard input")
    restore.add_argument("--replace", action="store_true", help="delete everything that the database holds now")
    restore.add_argument(
        "--ignore-key", action="store_true", help="go on even if this secret key cannot read the credentials"
    )

    summary = "delete the events and records that are older than their settings allow"
    example = "TAILTUNER_KEEP_RECORDS_DAYS=90 tailtuner expire --dry-run"
    expire = commands.add("expire", "maintenance:expire_now", summary).examples(example)
    expire.add_argument("--dry-run", action="store_true", help="count what is due, and delete nothing")
    add_json(expire)

    summary = "switch the installation to this secret key, after the old one was lost or retired"
    commands.add("adopt-key", "maintenance:adopt_key", summary).examples("TAILTUNER_SECRET_KEY=... tailtuner adopt-key")
