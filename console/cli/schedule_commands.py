"""The flags of `tailtuner schedule`."""

from typing import Any

from console.cli.flags import add_actions, add_command, add_json, duration

_SCHEDULE_ACTIONS = {
    "remove": "delete a schedule and its history; its runs stay",
    "pause": "let a schedule's times pass",
    "resume": "end a pause",
    "run": "run a schedule's job now, in this process, and do what it does with the result",
    "history": "list what came of each of a schedule's times",
    "baseline": "choose the run that results are compared with; by default, accept the latest",
}


def add_schedule(commands: Any) -> None:
    actions = add_actions(commands, "schedule", "repeat a benchmark or a study")
    _add_schedule_add(actions)
    add_json(add_command(actions, "list", "schedules:listing", "list the schedules", "tailtuner schedule list --json"))
    parsers = {
        name: add_command(actions, name, f"schedules:{name}", summary, f"tailtuner schedule {name} nightly")
        for name, summary in _SCHEDULE_ACTIONS.items()
    }
    for parser in parsers.values():
        parser.add_argument("name")
        add_json(parser)
    parsers["run"].add_argument("--ignore-window", action="store_true", help="also outside its maintenance window")
    parsers["history"].add_argument("--limit", type=int, default=30, help="default 30")
    parsers["baseline"].add_argument("run", nargs="?", type=int, metavar="RUN")


def _add_schedule_add(actions: Any) -> None:
    parser = add_command(
        actions,
        "add",
        "schedules:add",
        "store a schedule, which runs while the console does",
        "# Every night, and an alert if it got worse",
        "tailtuner schedule add nightly --cron '0 3 * * *' -- bench --target prod --rate 20 --duration 5m",
        "# Tune a staging twin on Sundays, and roll the winner out to production",
        "tailtuner schedule add weekly --cron '0 2 * * sun' --time-zone Europe/Berlin --window 02:00-05:00 \\",
        "    --winner apply --to prod --publish -- tune --target staging --slo 'e2e:p99<=2s' --budget 1h",
    )
    parser.add_argument("name")
    parser.add_argument("job", nargs="+", metavar="JOB", help="after --: bench or tune, with its flags")
    parser.add_argument("--cron", required=True, help="minute, hour, day, month and weekday")
    parser.add_argument("--time-zone", "--timezone", default="UTC", metavar="NAME", help="default: UTC")
    parser.add_argument("--window", default="", help="02:00-05:00, 'sat,sun 22:00-06:00', or 2h from each time")
    parser.add_argument("--replace", action="store_true", help="change the schedule of that name, if there is one")
    add_json(parser)
    then = parser.add_argument_group("with each result")
    then.add_argument("--notify", choices=["changes", "always"], default="changes", help="default: changes")
    then.add_argument("--publish", action="store_true", help="publish a factsheet")
    then.add_argument("--winner", choices=["keep", "propose", "apply"], default="keep", help="default: keep")
    then.add_argument("--to", metavar="TARGET", help="where the winner goes (default: the target that is tuned)")
    then.add_argument("--real-traffic", action="store_true", help="watch the rollout under it, and send no probe")
    then.add_argument("--watch", type=duration, metavar="TIME", help="how long to watch the rollout")
