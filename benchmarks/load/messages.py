"""What passes through the pipes between a load process and its parent."""

import math
import struct
from typing import IO, Any

import msgspec

from benchmarks.endpoint import Endpoint
from benchmarks.workloads.spec import Load, Workload
from benchmarks.workloads.text import TokenScale

UNKNOWN_SERVER_FIELDS = ("ignore_eos", "stream_options")  # Most take or ignore these; one that does not says so.

_LENGTH = struct.Struct("<Q")


class Plan(msgspec.Struct, frozen=True, kw_only=True, tag=True):
    endpoint: Endpoint
    model: str
    workload: Workload
    load: Load
    scale: TokenScale = TokenScale()
    context_tokens: int | None = None
    fields: tuple[str, ...] = UNKNOWN_SERVER_FIELDS  # The optional ones that its requests may carry.
    models: tuple[str, ...] = ()  # Those that rows name and the server lists.
    route: str = ""  # The path of its requests, if they were turned away from the usual one.
    nonce: str = ""
    shard: int = 0
    shards: int = 1
    goes_on: bool = False  # The load outlasts its window, and is measured from each `Steer` to the next `Cut`.


class Start(msgspec.Struct, tag=True):
    at: float  # On the monotonic clock, which the processes of one machine share.
    until: float = math.inf  # Its deadline.


class Steer(msgspec.Struct, tag=True):
    at: float  # The new load's time 0.
    load: Load


class Cut(msgspec.Struct, tag=True):
    pass


class Ready(msgspec.Struct, tag=True):
    pass


class Batch(msgspec.Struct, kw_only=True, tag=True):
    rows: bytes  # Of the requests that ended since the last batch.
    labels: list[str]
    gaps: bytes  # The table of their histograms.
    in_flight: int
    cpu_s: float
    resent: int
    shortage: str
    stopped_at_s: float | None = None
    is_settled: bool = False  # Every request that is due in the window has ended.
    final: bool = False


_decode = msgspec.msgpack.Decoder(Plan | Start | Steer | Cut | Ready | Batch).decode


def frame(message: msgspec.Struct) -> bytes:
    payload = msgspec.msgpack.encode(message)
    return _LENGTH.pack(len(payload)) + payload


def read_message(pipe: IO[bytes]) -> Any:
    """The next message, or None once the other side has gone."""
    header = pipe.read(_LENGTH.size)
    if len(header) < _LENGTH.size:
        return None
    (length,) = _LENGTH.unpack(header)
    payload = pipe.read(length)
    return _decode(payload) if len(payload) == length else None
