"""A target's history as JSON."""

from typing import Any

from console.serving.models import Setting


def setting_json(setting: Setting) -> dict[str, Any]:
    same = {name: getattr(setting, name) for name in ("knobs", "standing", "why")}
    return {"setting": setting.pk, "since": setting.since.isoformat()} | same
