"""Server-sent events, as the WHATWG specification defines them."""

MAX_EVENT_BYTES = 4 * 2**20
_BOM = b"\xef\xbb\xbf"


class EventTooLarge(Exception):
    pass


class EventParser:
    """Turns bytes, split anywhere, into (type, data) pairs. An event that the stream cuts short is never returned."""

    __slots__ = ("_after_cr", "_clean", "_data", "_line", "_size", "_started", "_type")

    def __init__(self) -> None:
        self._line = b""
        self._data: list[bytes] = []
        self._type = b""
        self._size = 0
        self._started = self._after_cr = False
        self._clean = True  # Between events, with nothing held back.

    def feed(self, chunk: bytes) -> list[tuple[bytes, bytes]]:
        # Nearly every read is exactly one event of one line.
        if (
            self._clean
            and chunk.startswith(b"data: ")
            and chunk.endswith(b"\n\n")
            and chunk.find(b"\n") == len(chunk) - 2
            and b"\r" not in chunk
        ):
            self._started = True
            return [(b"", chunk[6:-2])]
        return self._feed_lines(chunk) if chunk else []

    def _feed_lines(self, chunk: bytes) -> list[tuple[bytes, bytes]]:
        if self._after_cr and chunk.startswith(b"\n"):
            chunk = chunk[1:]
        self._after_cr = chunk.endswith(b"\r")
        *lines, self._line = (self._line + chunk.replace(b"\r\n", b"\n").replace(b"\r", b"\n")).split(b"\n")
        if lines and not self._started:
            self._started = True
            lines[0] = lines[0].removeprefix(_BOM)
        events = []
        for line in lines:
            if line:
                self._take_field(line)
                continue
            if self._data:
                events.append((self._type, b"\n".join(self._data)))
            self._data, self._type, self._size = [], b"", 0
        if self._size + len(self._line) > MAX_EVENT_BYTES:
            raise EventTooLarge
        self._clean = not (self._line or self._data or self._type or self._after_cr)
        return events

    def _take_field(self, line: bytes) -> None:
        name, _, value = line.partition(b":")
        value = value.removeprefix(b" ")
        if name == b"event":
            self._type = value
        elif name in (b"data", b"error"):  # Some llama.cpp releases report a failure in a field of that name.
            self._data.append(value)
            self._size += len(value) + 1
            if name == b"error":
                self._type = name
