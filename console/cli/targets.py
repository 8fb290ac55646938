from argparse import Namespace

from django.core.exceptions import ValidationError

from benchmarks.errors import BadInput
from console.cli import inputs, output
from console.core.secrets import Secrets
from console.targets.models import Target
from console.targets.selectors import target_json
from console.targets.services import check_edit, check_launch, check_place

_PLACE = ("queue", "gpu_set", "serve_at")
_DESCRIPTION = ("name", "gpu_model", "gpu_count", "model_revision", "intended_use", "limits")


def add(options: Namespace) -> int:
    target = inputs.target_from(options)
    for name in (*_PLACE, *_DESCRIPTION):
        setattr(target, name, getattr(options, name))
    check_place(target)
    check_launch(target, Secrets.unseal(target.sealed_secrets))
    check_edit(target)
    try:
        target.full_clean()
    except ValidationError as error:
        raise BadInput(" ".join(f"{field}: {said[0]}" for field, said in error.message_dict.items())) from None
    target.save()
    if options.json:
        output.print_json(target_json(target))
    else:
        output.say(f"Stored the target {target.name}.")
    return 0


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
