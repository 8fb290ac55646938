"""kombu's filesystem transport, whose own reader can take a message before it is written, which ends the worker."""

import contextlib
import logging
import time
import uuid
from pathlib import Path
from queue import Empty
from typing import Any

from kombu.transport import filesystem, virtual
from kombu.utils.json import dumps, loads

logger = logging.getLogger(__name__)


class Channel(filesystem.Channel):
    # Every message names its queue, so the routing tables need no files, which have the same race.
    supports_fanout = False
    get_table = virtual.Channel.get_table

    # kombu's two base classes give the second parameter different names, and pass it by position.
    def _put(self, queue: str, payload: Any, **_: Any) -> None:  # type: ignore[override]
        stem = Path(self.data_folder_out) / f"{round(time.monotonic() * 1000)}_{uuid.uuid4()}"
        stem.write_text(dumps(payload))
        stem.rename(f"{stem}.{queue}.msg")

    def _get(self, queue: str, timeout: float | None = None) -> Any:
        for path in sorted(Path(self.data_folder_in).iterdir()):
            if path.name.partition(".")[2] == f"{queue}.msg":
                with contextlib.suppress(FileNotFoundError):  # Whoever deletes it has it.
                    content = path.read_bytes()
                    path.unlink()
                    try:
                        return loads(content)
                    except ValueError:  # As after a power cut. The rows are the truth, so the work is queued again.
                        logger.warning("Dropped the unreadable message %s", path.name)
        raise Empty


class Transport(filesystem.Transport):
    Channel = Channel
