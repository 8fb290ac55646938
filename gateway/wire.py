"""What a gateway and its console tell each other, each second."""

from typing import Annotated, Any

import msgspec

from gateway.records import Record

FORMAT = 1
SYNC_PATH = "/gateways/sync/"

_Name = Annotated[str, msgspec.Meta(max_length=300)]
_Count = Annotated[int, msgspec.Meta(ge=0, lt=2**62)]


class InstanceReport(msgspec.Struct, kw_only=True):
    format: int = FORMAT
    instance: _Name  # New with each process.
    host: _Name = ""
    revision: _Name = ""  # Of the settings in force.
    refusal: str = ""  # Why it did not take the latest.
    busy: dict[str, _Count] = {}  # Attempts at each upstream, counted after those settings were applied.
    limits: dict[str, _Count] = {}
    overdue: dict[str, _Count] = {}  # Requests of each set that are late, and have not ended.
    dropped: _Count = 0
    is_leaving: bool = False
    clock_s: float = 0.0  # Its own, from which the console tells how far off its records' times are.
    batch: _Count = 0  # A batch may come twice.
    records: list[Record] = []


class Orders(msgspec.Struct, kw_only=True):
    revision: str
    settings: dict[str, Any] | None = None  # None if the gateway has them already.
