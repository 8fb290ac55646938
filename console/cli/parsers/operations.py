"""The flags of the commands for targets, gateways, monitors, schedules and alerts."""

from argparse import BooleanOptionalAction
from typing import Any

from console.cli.parsers.flags import Commands, add_flags, add_json, add_reading, add_server, add_slo, duration
from console.gateways.requests import PreviewRequest
from console.targets.requests import TargetRequest
from gateway.cache_settings import CacheSettings

_TARGET_ACTIONS = {
    "stop": "stop the server that a rollout left serving",
    "restore": "bring a serving target's server back to its stored settings",
    "history": "list all the settings that a target has had",
    "test": "test the connection; this starts the server only if it runs on the worker's own machine",
}
_MONITOR_ACTIONS = {
    "status": "judge a target's recent traffic: exit status 0 met, 99 missed, 98 inconclusive or no data",
    "remove": "stop monitoring a target, and delete its history of traffic",
}
_SCHEDULE_ACTIONS = {
    "remove": "delete a schedule and its history; its runs stay",
    "pause": "pause a schedule",
    "resume": "resume a paused schedule",
    "run": "run a schedule's job now, in this process, and act on the result as usual",
    "history": "list a schedule's past turns and their results",
    "baseline": "choose the run that a schedule's results are compared with",
}


def add_target(commands: Commands) -> None:
    actions = commands.add_actions("target", "store, list and stop targets")
    add = actions.add("add", "targets:add", "store a target").examples(
        "tailtuner target add prod --url http://gpu-host:8000 --gpu-model H100 --gpu-count 2 --price-per-hour 5.6",
        "tailtuner target add staging --launch 'vllm serve MODEL' --set max_num_seqs=64",
    )
    add.add_argument("name", help="a name for it")
    add_server(add, TargetRequest)
    add_flags(add, TargetRequest, "target")
    add_flags(add.add_argument_group("for factsheets"), TargetRequest, "notes")
    add_json(add)
    add_json(actions.add("list", "targets:listing", "list the targets").examples("tailtuner target list --json"))
    actions.add_named("target", "prod", _TARGET_ACTIONS)


def add_gateway(commands: Commands) -> None:
    summary = "hold an SLO on live traffic, as a proxy in front of your replicas"
    parser = commands.add("gateway", "gateway:gateway", summary).examples(
        "# It finds how many requests the replicas can take, and refuses the excess with 429",
        "tailtuner gateway --upstream http://gpu-1:8000 http://gpu-2:8000 --port 8080 --slo 'e2e:p99<=2s'",
        "# From a file, which SIGHUP reloads, or live from the console",
        "tailtuner gateway --settings gateway.toml",
        "TAILTUNER_TOKEN_GATEWAY=... tailtuner gateway --console https://tailtuner.internal",
        "# A tuned concurrency for your own nginx",
        "tailtuner gateway --upstream http://gpu-1:8000 --limit 48 --export nginx",
    )
    several: dict[str, Any] = {"action": "extend", "nargs": "+", "default": [], "metavar": "URL"}
    parser.add_argument("--upstream", **several, help="the URLs of the replicas of one model")
    parser.add_argument("--port", type=int, default=8080, help="the port to listen on (default 8080)")
    parser.add_argument("--host", default="127.0.0.1", help="the address to listen on (default 127.0.0.1)")
    parser.add_argument("--slo", action="append", default=[], metavar="SPEC", help="an objective, such as e2e:p99<=2s")
    parser.add_argument(
        "--limit", type=int, metavar="N", help="fix the number of requests in flight, instead of finding it"
    )
    parser.add_argument(
        "--policy", action="append", default=[], metavar="NAME=VALUE", help="set a traffic policy, as in simulate"
    )
    parser.add_argument("--fallback", **several, help="replicas that policies spill or degrade to")
    parser.add_argument("--fallback-model", default="", metavar="NAME", help="the model that the fallback serves")
    parser.add_argument("--model-version", default="", metavar="TEXT", help="a version to note in the records")
    parser.add_argument("--instances", type=int, metavar="N", help="how many gateways share the fixed limits")
    parser.add_argument("--settings", metavar="FILE", help="read settings from a TOML file; flags override it")
    parser.add_argument(
        "--console", metavar="URL", help="take settings from this console, with the token in TAILTUNER_TOKEN_GATEWAY"
    )
    parser.add_argument("--export", choices=["nginx"], help="print the limit as nginx configuration, and exit")
    access = parser.add_argument_group("access")
    access.add_argument(
        "--caller-key",
        action="append",
        default=[],
        metavar="KEY",
        help="a key that callers must send; safer in TAILTUNER_API_KEY_CALLERS, as A,B",
    )
    access.add_argument(
        "--upstream-key",
        metavar="KEY",
        help="sent upstream in place of a caller's key; safer in TAILTUNER_API_KEY_UPSTREAM",
    )
    access.add_argument("--ca-cert", metavar="FILE", help="a private CA of the upstreams or the console, as PEM")
    access.add_argument("--max-body-bytes", type=int, metavar="N", help="the largest request body (default 16 MiB)")
    access.add_argument("--timeout", type=duration, help="how long an upstream may be silent (default 600 s)")
    access.add_argument(
        "--drain-timeout",
        type=duration,
        default=600.0,
        help="how long to finish requests after SIGTERM (default 600 s)",
    )
    add_flags(parser.add_argument_group("response cache"), CacheSettings, "cache")
    watching = parser.add_argument_group("watching")
    watching.add_argument("--records", action="store_true", help="print one line of JSON for each request")
    watching.add_argument("--otlp", metavar="URL", help="send spans to this OTLP/HTTP collector")
    watching.add_argument(
        "--otlp-header", action="append", default=[], metavar="'NAME: VALUE'", help="a header to send to the collector"
    )


def add_preview(commands: Commands) -> None:
    summary = "measure what a response cache would do for your prompts: its hit rate, and its effect on p99"
    example = "tailtuner preview-cache --url http://localhost:8001 --prompts monday.jsonl --rate 5 --cache exact"
    parser = commands.add("preview-cache", "previews:preview", summary).examples(example)
    add_json(parser)
    add_server(parser, PreviewRequest)
    add_flags(parser, PreviewRequest, "load", "workload", "cache")
    add_reading(parser)


def add_shift(commands: Commands) -> None:
    summary = "roll out new replicas by moving a gateway's traffic to them in steps"
    parser = commands.add("shift", "rollouts:shift", summary).examples(
        "# Exit status 0 if they are promoted, 99 if the traffic is moved back, and 98 if the guard cannot tell",
        "tailtuner shift --gateway chat --to green-1 green-2 --steps 5,25,50 --duration 5m",
    )
    parser.add_argument("--gateway", required=True, metavar="NAME", help="a stored gateway")
    parser.add_argument("--to", required=True, nargs="+", metavar="TARGET", help="the new replicas, as stored targets")
    parser.add_argument(
        "--steps", metavar="A,B,C", help="the percent of traffic at each step before 100 (default 5,25,50)"
    )
    parser.add_argument("--duration", type=duration, help="how long each step lasts (default 2m)")
    add_json(parser)


def add_monitor(commands: Commands) -> None:
    actions = commands.add_actions("monitor", "watch the real traffic of targets")
    _add_monitor_set(actions)
    listing = actions.add("list", "monitors:listing", "list the monitored targets, worst first")
    add_json(listing.examples("tailtuner monitor list"))
    actions.add_named("monitor", "prod", _MONITOR_ACTIONS)
    rules = actions.add("rules", "monitors:rules", "print the alerts as rules for Prometheus").examples(
        "tailtuner monitor rules > tailtuner.rules.yml",
        "tailtuner monitor rules prod --format prometheusrule --label release=monitoring > prod.rules.yml",
    )
    rules.add_argument("names", nargs="*", metavar="NAME", help="the targets (default: all that are monitored)")
    formats = "a rule file (the default), or a PrometheusRule for each target"
    rules.add_argument("--format", choices=["rules", "prometheusrule"], default="rules", help=formats)
    rules.add_argument(
        "--label", action="append", metavar="NAME=VALUE", help="a label for a ruleSelector to pick it by"
    )
    token = actions.add("token", "monitors:token", "print the bearer token of the console's /metrics")
    token.examples("tailtuner monitor token")


def _add_monitor_set(actions: Commands) -> None:
    summary = "monitor a target, or change its monitor. A flag replaces the earlier value, and '' clears it"
    parser = actions.add("set", "monitors:set_up", summary).examples(
        "tailtuner monitor set prod --slo 'e2e:p99<=2s'",
        "tailtuner monitor set prod --rule 'e2e:p95>2s over 5m for 2m' --stage 'queue<=300ms' --probe",
        "# Every replica together, from a Prometheus that scrapes them already",
        """tailtuner monitor set prod --source prometheus --prometheus http://prometheus:9090 --labels 'job="chat"'""",
    )
    parser.add_argument("name", help="a stored target")
    add_slo(parser)
    parser.add_argument(
        "--rule", action="append", metavar="RULE", help="an alert rule, such as 'e2e:p95>2s over 5m for 2m'"
    )
    parser.add_argument(
        "--stage",
        action="append",
        metavar="STAGE",
        help="a stage's latency budget: 'NAME<=BUDGET [from HISTOGRAM{LABELS} [xN]]'",
    )
    parser.add_argument(
        "--composite", metavar="SPEC", help="an objective for the server and the stages outside it together"
    )
    parser.add_argument(
        "--source",
        choices=["scrape", "prometheus", "gateway"],
        help="where the figures come from (default scrape, for a new monitor)",
    )
    parser.add_argument(
        "--prometheus",
        metavar="URL",
        help="the Prometheus to ask; its bearer token is read from TAILTUNER_PROMETHEUS_TOKEN",
    )
    parser.add_argument("--labels", metavar="LABELS", help="the labels that select the server's series in Prometheus")
    parser.add_argument("--probe", action=BooleanOptionalAction, help="send a probe, a one-token request, every minute")
    add_json(parser)


def add_schedule(commands: Commands) -> None:
    actions = commands.add_actions("schedule", "repeat a benchmark, a study or a choice")
    _add_schedule_add(actions)
    add_json(actions.add("list", "schedules:listing", "list the schedules").examples("tailtuner schedule list --json"))
    parsers = actions.add_named("schedule", "nightly", _SCHEDULE_ACTIONS)
    parsers["run"].add_argument("--ignore-window", action="store_true", help="run it even outside its window")
    parsers["history"].add_argument("--limit", type=int, default=30, help="how many turns to list (default 30)")
    parsers["baseline"].add_argument(
        "run", nargs="?", type=int, metavar="RUN", help="a run's number (default: the latest result)"
    )


def _add_schedule_add(actions: Commands) -> None:
    parser = actions.add("add", "schedules:add", "store a schedule; it runs only while a console is running").examples(
        "# Every night, and an alert if it got worse",
        "tailtuner schedule add nightly --cron '0 3 * * *' -- bench --target prod --rate 20 --duration 5m",
        "# Tune a staging copy on Sundays, and roll the winner out to production",
        "tailtuner schedule add weekly --cron '0 2 * * sun' --time-zone Europe/Berlin --window 02:00-05:00 \\",
        "    --winner apply --to prod --publish -- tune --target staging --slo 'e2e:p99<=2s' --budget 1h",
    )
    parser.add_argument("name", help="a name for it")
    parser.add_argument("job", nargs="+", metavar="JOB", help="after --: bench, tune or choose, with its flags")
    parser.add_argument("--cron", required=True, help="when it runs: minute, hour, day, month and weekday, as in cron")
    parser.add_argument(
        "--time-zone", "--timezone", default="UTC", metavar="NAME", help="the zone of its times (default UTC)"
    )
    parser.add_argument(
        "--window", default="", help="when a job may run: 02:00-05:00, 'sat,sun 22:00-06:00', or 2h from each time"
    )
    parser.add_argument("--replace", action="store_true", help="change the schedule of that name, if there is one")
    add_json(parser)
    then = parser.add_argument_group("with each result")
    then.add_argument(
        "--notify",
        choices=["changes", "always"],
        default="changes",
        help="send a message when a result changes, or always (default changes)",
    )
    then.add_argument("--publish", action="store_true", help="publish a factsheet")
    then.add_argument(
        "--winner",
        choices=["keep", "propose", "apply"],
        default="keep",
        help="only keep a winner on record, propose it for approval, or apply it (default keep)",
    )
    then.add_argument("--to", metavar="TARGET", help="the target that gets the winner (default: the one that is tuned)")
    then.add_argument(
        "--real-traffic", action="store_true", help="judge the rollout by real traffic, with no synthetic load"
    )
    then.add_argument("--watch", dest="watch_s", type=duration, metavar="TIME", help="how long to watch the rollout")


def add_alerts(commands: Commands) -> None:
    actions = commands.add_actions("alert", "list and silence alerts")
    listing = actions.add("list", "alerts:listing", "list the alerts that are firing, and the silences in force")
    listing.examples("tailtuner alert list --all")
    listing.add_argument("--all", action="store_true", help="also list the last 200 that have ended")
    summary = "stop messages for a time: those of one alert, one target or one kind, or else all"
    silence = actions.add("silence", "alerts:silence", summary).examples(
        "tailtuner alert silence 12 --for 2h",
        "tailtuner alert silence --target prod --for 30m --reason 'driver upgrade'",
    )
    silence.add_argument("alert", nargs="?", type=int, metavar="ALERT", help="an alert's number")
    silence.add_argument("--target", metavar="NAME", help="only this target's alerts")
    silence.add_argument("--kind", default="", help="only alerts of this kind, such as regression")
    silence.add_argument(
        "--for", dest="duration_s", type=duration, required=True, metavar="TIME", help="how long the silence lasts"
    )
    silence.add_argument("--reason", default="", help="why, for your colleagues")
    unsilence = actions.add("unsilence", "alerts:unsilence", "end a silence").examples("tailtuner alert unsilence 3")
    unsilence.add_argument("silence", type=int, metavar="SILENCE", help="the silence's number")
    for parser in (listing, silence, unsilence):
        add_json(parser)


def add_receivers(commands: Commands) -> None:
    actions = commands.add_actions("receiver", "set where alerts go")
    add = actions.add("add", "alerts:add_receiver", "store a receiver, a place that alerts are sent to").examples(
        "tailtuner receiver add team --format slack --url - < webhook-url.txt",
        "tailtuner receiver add pager --format alertmanager --url http://alertmanager:9093 --severity page",
        "tailtuner receiver add mail --format email --url smtp://localhost --from tt@example.com --to sre@example.com",
    )
    remove = actions.add("remove", "alerts:remove_receiver", "delete a receiver")
    remove.examples("tailtuner receiver remove team")
    test = actions.add("test", "alerts:try_receiver", "send a receiver a test message; exit 1 if it does not arrive")
    test.examples("tailtuner receiver test team")
    listing = actions.add("list", "alerts:list_receivers", "list the receivers").examples("tailtuner receiver list")
    for parser in (add, remove, test):
        parser.add_argument("name", help="the receiver's name")
    add.add_argument(
        "--format", required=True, choices=["slack", "webhook", "alertmanager", "email"], help="the kind of receiver"
    )
    add.add_argument("--url", required=True, help="the webhook's or mail server's URL; - reads it from standard input")
    add.add_argument("--to", action="append", default=[], metavar="ADDRESS", help="an email's recipient")
    add.add_argument("--from", dest="sender", default="", metavar="ADDRESS", help="an email's sender")
    add.add_argument(
        "--severity",
        choices=["page", "ticket", "info"],
        default="info",
        help="the lowest severity that it gets (default info)",
    )
    add.add_argument(
        "--target", action="append", default=[], metavar="NAME", help="send it only this target's alerts (default all)"
    )
    add.add_argument("--replace", action="store_true", help="change the receiver of that name, if there is one")
    for parser in (add, remove, test, listing):
        add_json(parser)
