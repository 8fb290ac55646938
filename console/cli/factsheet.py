from argparse import Namespace
from pathlib import PurePath

from benchmarks.errors import BadInput
from console.accounts.roles import current_actor
from console.cli import output
from console.cli.terminal import STANDARD_STREAM, terminal
from console.factsheets import services
from console.factsheets.builders import draft
from console.factsheets.document import Factsheet
from console.factsheets.exports import CONTENT_TYPES, export
from console.factsheets.inputs import Inputs


def factsheet(options: Namespace) -> None:
    path = options.output if options.output != STANDARD_STREAM else None
    ending = PurePath(path).suffix.lower().removeprefix(".") if path else ""
    file_format = options.format or (ending if ending in CONTENT_TYPES else "md")
    if file_format == "pdf" and not path and terminal().is_screen():
        raise BadInput("A PDF cannot be shown in a terminal. Give --output FILE.")
    if path:
        terminal().check_writable(path)
    sheet, stored_json = _sheet_for(options)
    output.write(export(sheet, file_format, paper=options.paper, stored_json=stored_json), path)


def _sheet_for(options: Namespace) -> tuple[Factsheet, str]:
    """With its stored JSON, if it is published."""
    given = Inputs(**{name: getattr(options, name) for name in Inputs.__struct_fields__})
    if (options.start or options.end) and options.target is None:
        raise BadInput("--from and --to choose a target's runs. Give --target NAME, or leave them out.")
    if options.published is None:
        sheet = draft(given, options.run, options.study, options.choice, options.target, options.start, options.end)
        if not options.publish:
            return sheet, ""
        version = services.publish(sheet, published_by=current_actor().name)
        output.note(f"Published as factsheet {version.pk}: {version}.")
    elif options.publish or given != Inputs():
        raise BadInput("A published factsheet never changes. Make a new one from its run, study, choice or target.")
    else:
        version = services.version_numbered(options.published)
    return version.sheet(), version.document
