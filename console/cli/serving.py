"""`tailtuner target stop`, `restore` and `history`."""

from argparse import Namespace

from benchmarks.engines.knobs import format_knobs
from console.cli import inputs, output
from console.cli.progress import follow
from console.core.templatetags import when
from console.jobs.services import end_vanished
from console.targets.models import Upkeep
from console.targets.selectors import is_serving, setting_json, target_named
from console.targets.services import require_managed, start_upkeep


def stop(options: Namespace) -> int:
    if upkeep := start(options):
        follow(upkeep)
    return report(options, upkeep)


restore = stop  # `start` tells them apart.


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


def start(options: Namespace) -> Upkeep | None:
    target = target_named(options.name)
    require_managed(target)
    end_vanished()
    stops = options.handler == "serving:stop"
    return start_upkeep(target, stops=stops, **inputs.job_owner()) if is_serving(target) else None


def report(options: Namespace, _: Upkeep | None) -> int:
    target = target_named(options.name)
    serving = is_serving(target)
    if options.json:
        output.print_json({"name": target.name, "serving": serving})
    else:
        output.say(f"{target} serves its settings in force." if serving else f"{target} is stopped.")
    return 0
