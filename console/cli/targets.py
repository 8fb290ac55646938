from console.targets import services
from console.targets.requests import TargetRequest
from console.cli.progress import job_owner
from console.accounts.actors import current_actor
from console.targets.selectors import target_named
from console.cli.inputs import request_from, given_in, flags_given, upload_named
from console.cli import output
from console.runs.services import resolve
from argparse import Namespace

from django.core.exceptions import ValidationError

from benchmarks.errors import BadInput
from console.cli import inputs, output
from console.core.secrets import Secrets
from console.targets.models import Target
from console.targets.selectors import target_json
from console.targets.services import check_edit, check_launch, check_place

def add(options: Namespace) -> int:
    target = services.target_for_job(None, request_from(options, TargetRequest))
    target.name = options.name
    services.save_target(target)
    return output.answer(options, target_json(target), f"Stored the target {target.name}.")


def listing(options: Namespace) -> int:
    targets = [target_json(target) for target in Target.objects.select_related("server")]
    if options.json:
        output.print_json({"targets": targets})
    elif targets:
        rows = ([each["name"], each["kind"], each["url"] or each["command"]] for each in targets)
        output.print_table(["Name", "Kind", "URL or command"], rows, text_columns=3)
    else:
        output.say("No targets yet. Add one with: tailtuner target add NAME --url URL")
    return 0
