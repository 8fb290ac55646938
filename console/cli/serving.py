"""`tailtuner target stop`, `restore` and `history`."""

from argparse import Namespace

from benchmarks.engines.knobs import format_knobs
from console.cli import inputs, output
from console.cli.progress import follow
from console.jobs.services import end_vanished
from console.serving.services import is_serving, require_managed, start_upkeep
from console.targets.services import target_named
from console.ui.templatetags.figures import when


def stop(options: Namespace) -> int:
    return _keep_up(options, stops=True)


def restore(options: Namespace) -> int:
    return _keep_up(options, stops=False)


def history(options: Namespace) -> int:
    settings = list(target_named(options.name).history.all())
    if options.json:
        rows = [
            {
                "setting": each.pk,
                "since": each.since.isoformat(),
                "knobs": each.knobs,
                "standing": each.standing,
                "why": each.why,
            }
            for each in settings
        ]
        output.print_json({"settings": rows})
    else:
        lines = (
            [str(each.pk), when(each.since), format_knobs(each.knobs), each.get_standing_display(), each.why]
            for each in settings
        )
        output.print_table(["Setting", "Since", "Knobs", "Standing", "Why"], lines, text_columns=5)
    return 0


def _keep_up(options: Namespace, *, stops: bool) -> int:
    target = target_named(options.name)
    require_managed(target)
    end_vanished()
    if is_serving(target):
        follow(start_upkeep(target, stops=stops, created_by=inputs.author(), inline=True), total_s=None)
    serving = is_serving(target)
    if options.json:
        output.print_json({"name": target.name, "serving": serving})
    else:
        output.say(f"{target} serves its settings in force." if serving else f"{target} is stopped.")
    return 0
