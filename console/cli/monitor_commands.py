"""The flags of `tailtuner monitor`."""

from argparse import BooleanOptionalAction
from typing import Any

from console.cli.flags import add_json, add_slo, add_actions, add_command


def add_monitor(commands: Any) -> None:
    actions = add_actions(commands, "monitor", "watch the real traffic of targets")
    _add_monitor_set(actions)
    add_json(
        add_command(
            actions, "list", "monitors:listing", "list the monitors, worst first", "tailtuner monitor list"
        )
    )
    for name, summary in (
        ("status", "judge a target's recent traffic: exit status 0 met, 99 missed, 98 inconclusive or no data"),
        ("remove", "stop monitoring a target, and delete its history of traffic"),
    ):
        action = add_command(actions, name, f"monitors:{name}", summary, f"tailtuner monitor {name} prod")
        action.add_argument("name")
        add_json(action)
    summary, example = "print the alerts as rules for Prometheus", "tailtuner monitor rules > tailtuner.rules.yml"
    rules = add_command(actions, "rules", "monitors:rules", summary, example)
    rules.add_argument("names", nargs="*", metavar="NAME", help="default: every monitored target")
    add_command(
        actions,
        "token",
        "monitors:token",
        "print the bearer token of the console's /metrics",
        "tailtuner monitor token",
    )


def _add_monitor_set(actions: Any) -> None:
    parser = add_command(
        actions,
        "set",
        "monitors:set_up",
        "monitor a target, or change how. A flag replaces what it names, and '' clears it",
        "tailtuner monitor set prod --slo 'e2e:p99<=2s'",
        "tailtuner monitor set prod --rule 'e2e:p95>2s over 5m for 2m' --stage 'queue<=300ms' --probe",
        "# Every replica together, from a Prometheus that scrapes them already",
        """tailtuner monitor set prod --source prometheus --prometheus http://prometheus:9090 --labels 'job="chat"'""",
    )
    parser.add_argument("name", help="a stored target")
    add_slo(parser)
    parser.add_argument("--rule", action="append", metavar="RULE", help="a plain rule")
    parser.add_argument("--stage", action="append", metavar="STAGE", help="NAME<=BUDGET [from HISTOGRAM{LABELS} [xN]]")
    parser.add_argument("--composite", metavar="SPEC", help="an objective for the server and its outside stages")
    parser.add_argument("--source", choices=["scrape", "prometheus", "gateway"], help="at first: scrape")
    parser.add_argument("--prometheus", metavar="URL", help="its bearer token is read from TAILTUNER_PROMETHEUS_TOKEN")
    parser.add_argument("--labels", metavar="LABELS", help="of the server's series in Prometheus")
    parser.add_argument("--probe", action=BooleanOptionalAction, help="send one tiny request a minute")
    add_json(parser)
