"""The flags of the commands for alerts and their receivers."""

from typing import Any

from console.cli.flags import add_actions, add_command, add_json, duration


def add_alerts(commands: Any) -> None:
    actions = add_actions(commands, "alert", "list and silence alerts")
    listing = add_command(
        actions,
        "list",
        "alerts:listing",
        "list what is firing, and the silences in force",
        "tailtuner alert list --all",
    )
    listing.add_argument("--all", action="store_true", help="also the last 200 that are over")
    silence = add_command(
        actions,
        "silence",
        "alerts:silence",
        "hold messages back: those of one alert, a target or a kind, or else all",
        "tailtuner alert silence 12 --for 2h",
        "tailtuner alert silence --target prod --for 30m --reason 'driver upgrade'",
    )
    silence.add_argument("alert", nargs="?", type=int, metavar="ALERT")
    silence.add_argument("--target", metavar="NAME")
    silence.add_argument("--kind", default="", help="such as regression")
    silence.add_argument("--for", dest="duration_s", type=duration, required=True, metavar="TIME")
    silence.add_argument("--reason", default="")
    unsilence = add_command(actions, "unsilence", "alerts:unsilence", "end a silence", "tailtuner alert unsilence 3")
    unsilence.add_argument("silence", type=int, metavar="SILENCE")
    for parser in (listing, silence, unsilence):
        add_json(parser)


def add_receivers(commands: Any) -> None:
    actions = add_actions(commands, "receiver", "set where alerts go")
    add = add_command(
        actions,
        "add",
        "alerts:add_receiver",
        "store a receiver",
        "tailtuner receiver add team --format slack --url - < webhook-url.txt",
        "tailtuner receiver add pager --format alertmanager --url http://alertmanager:9093 --severity page",
        "tailtuner receiver add mail --format email --url smtp://localhost --from tt@example.com --to sre@example.com",
    )
    remove = add_command(
        actions, "remove", "alerts:remove_receiver", "delete a receiver", "tailtuner receiver remove team"
    )
    test = add_command(
        actions,
        "test",
        "alerts:try_receiver",
        "send it a test; exit 1 if that does not arrive",
        "tailtuner receiver test team",
    )
    listing = add_command(actions, "list", "alerts:list_receivers", "list the receivers", "tailtuner receiver list")
    for parser in (add, remove, test):
        parser.add_argument("name")
    add.add_argument("--format", required=True, choices=["slack", "webhook", "alertmanager", "email"])
    add.add_argument("--url", required=True, help="of the webhook or the mail server; - reads it from standard input")
    add.add_argument("--to", action="append", default=[], metavar="ADDRESS")
    add.add_argument("--from", dest="sender", default="", metavar="ADDRESS")
    add.add_argument("--severity", choices=["page", "ticket", "info"], default="info", help="the least that it hears")
    add.add_argument("--target", action="append", default=[], metavar="NAME", help="default: all")
    add.add_argument("--replace", action="store_true", help="change the receiver of that name, if there is one")
    for parser in (add, remove, test, listing):
        add_json(parser)
