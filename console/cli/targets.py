from argparse import Namespace
from typing import Any

from django.core.exceptions import ValidationError

from benchmarks.errors import BadInput
from benchmarks.launchers.address import parse_address
from console.cli import inputs, output
from console.jobs.queues import check_queue
from console.targets.models import Target


def add(options: Namespace) -> int:
    target = inputs.target_from(options)
    for name in ("name", "gpu_model", "gpu_count", "gpu_set", "model_revision", "intended_use", "limits"):
        setattr(target, name, getattr(options, name))
    target.queue = options.queue and check_queue(options.queue)
    target.serve_at = options.serve_at and str(parse_address(options.serve_at, field="serve_at"))
    try:
        target.full_clean()
    except ValidationError as error:
        raise BadInput(" ".join(f"{field}: {said[0]}" for field, said in error.message_dict.items())) from None
    target.save()
    if options.json:
        output.print_json(_as_json(target))
    else:
        output.say(f"Stored the target {target.name}.")
    return 0


def listing(options: Namespace) -> int:
    targets = [_as_json(target) for target in Target.objects.select_related("server")]
    if options.json:
        output.print_json({"targets": targets})
    elif targets:
        rows = ([each["name"], each["kind"], each["url"] or each["command"]] for each in targets)
        output.print_table(["Name", "Kind", "URL or command"], rows, text_columns=3)
    else:
        output.say("No targets yet. Add one with: tailtuner target add NAME --url URL")
    return 0


def _as_json(target: Target) -> dict[str, Any]:
    spec, server = target.spec, getattr(target, "server", None)
    return {
        "name": spec.name,
        "kind": "managed" if spec.command else "attached",
        "url": spec.url or (server and server.url) or None,
        "serving": bool(server) if spec.command else None,
        "command": str(spec.command_with({})) if spec.command else None,
        "engine": spec.engine_name,
        "knobs": spec.knobs,
        "queue": spec.queue or None,
        "gpu_model": spec.gpu_model or None,
        "gpu_count": spec.gpu_count,
        "price_per_hour": spec.price_per_hour,
        "grid_g_per_kwh": spec.grid_g_per_kwh,
        "pue": spec.pue,
        "model_revision": spec.model_revision or None,
        "intended_use": spec.intended_use or None,
        "limits": spec.limits or None,
    }
