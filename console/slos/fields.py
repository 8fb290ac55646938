from typing import Any

from console.slos.models import StoredSlo
from console.ui.forms import StoredChoiceField


class SloField(StoredChoiceField):
    """Shows each SLO with its objectives."""

    def __init__(self, **options: Any) -> None:
        super().__init__(StoredSlo, add_route="slo-new", label="SLO", **options)

    def label_from_instance(self, obj: Any) -> str:
        return f"{obj.name} ({', '.join(obj.objectives.split())})"
