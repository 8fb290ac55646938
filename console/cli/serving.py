"""`tailtuner target stop`, `restore` and `history`."""

from console.cli.progress import job_owner
from console.accounts.actors import current_actor
from console.targets.selectors import target_named
from console.cli.inputs import request_from, given_in, flags_given, upload_named
from console.cli import output
from console.runs.services import resolve
from argparse import Namespace

from benchmarks.engines.knobs import format_knobs
from console.cli import inputs, output
from console.cli.progress import follow
from console.core.templatetags import when
from console.jobs.services import end_vanished
from console.targets.models import Upkeep
from console.targets.selectors import is_serving, setting_json, target_named
from console.targets import services


def stop(options: Namespace) -> int:
    if upkeep := start_upkeep(options):
        follow(upkeep)
    return report_upkeep(options, upkeep)


restore = stop  # `start_upkeep` tells them apart.


def history(options: Namespace) -> int:
    settings = list(target_named(options.name).history.all())
    if options.json:
        output.print_json({"settings": list(map(setting_json, settings))})
    else:
        lines = (
            [str(each.pk), when(each.since), format_knobs(each.knobs), each.get_standing_display(), each.why]
            for each in settings
        )
        output.print_table(["Setting", "Since", "Knobs", "Standing", "Why"], lines, text_columns=5)
    return 0


def start_upkeep(options: Namespace) -> Upkeep | None:
    target = target_named(options.name)
    services.require_managed(target)
    end_vanished()
    stops = options.handler == "targets:stop"
    return services.start_upkeep(target, stops=stops, **job_owner()) if is_serving(target) else None


def report_upkeep(options: Namespace, _: Upkeep | None) -> int:
    target = target_named(options.name)
    serving = is_serving(target)
    if options.json:
        output.print_json({"name": target.name, "serving": serving})
    else:
        output.say(f"{target} serves its settings in force." if serving else f"{target} is stopped.")
    return 0
