"""What a server says about itself."""

from typing import Any

import msgspec

EMULATOR_OWNER = "tailtuner-emulator"


class ServerInfo(msgspec.Struct, frozen=True, kw_only=True):
    model: str
    model_source: str = ""  # The repository or path behind the served name.
    engine: str = ""  # Empty when it is not recognised.
    version: str = ""
    context_tokens: int | None = None
    settings: dict[str, Any] = {}
    settings_problem: str = ""  # Why a server that may disclose its settings did not, as a sentence.

    @property
    def is_simulated(self) -> bool:
        return self.engine == "emulator"
