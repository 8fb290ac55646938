"""A target as JSON."""

from typing import Any

from benchmarks.power.spec import shown_power_url
from console.targets.models import Target


def target_json(target: Target) -> dict[str, Any]:
    spec, server = target.spec, getattr(target, "server", None)
    return {
        "name": spec.name,
        "kind": "managed" if spec.command else "attached",
        "url": spec.url or (server and server.url) or None,
        "serving": bool(server) if spec.command else None,
        "command": str(spec.command_with({})) if spec.command else None,
        "launcher": target.launcher or None,
        "engine": spec.engine_name,
        "knobs": spec.knobs,
        "power_url": shown_power_url(spec.power_url) or None,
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
