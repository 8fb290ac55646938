"""Sends a command, follows its job, and shows what the console's own code for that command printed."""

import contextlib
import json
import threading
import time
import uuid
from argparse import Namespace
from typing import Any

import httpx
import msgspec

from benchmarks.errors import BadInput, CannotMeasure
from console.cli.display import displaying, on_interrupt
from console.cli.parsers.flags import records_format
from console.cli.remote.attachments import attachments_for, written_by
from console.cli.remote.connection import Connection
from console.cli.remote.offers import DOWNLOADS, not_offered, offer_for
from console.cli.terminal import Content, Piece, opened_for_writing, terminal

_POLL_S = 0.5
_WORKER_PATIENCE_S = 10.0  # One that has just started has not announced itself yet.

Answer = dict[str, Any]


def run_remotely(arguments: list[str], options: Namespace) -> int:
    console = Connection()
    if options.handler == DOWNLOADS:
        return _download(console, options)
    if not (offer := offer_for(options)):
        raise not_offered(arguments)
    for name in written_by(options):
        terminal().check_writable(name)
    command = _Command(console, arguments, options)
    with on_interrupt(command.interrupted.set) if offer.start else contextlib.nullcontext():
        return command.run()


class _Command:
    def __init__(self, console: Connection, arguments: list[str], options: Namespace) -> None:
        self.interrupted = threading.Event()
        self._console, self._arguments, self._options = console, arguments, options
        self._attachments = attachments_for(options)

    def run(self) -> int:
        answer = self._shown(self._send())
        while answer["status"] is None:
            if answer["job"]:
                self._follow(answer["job"])
            elif self.interrupted.wait(_POLL_S):
                raise KeyboardInterrupt
            asked = {"arguments": self._arguments, "subject": answer["subject"]}
            answer = self._shown(self._console.call("POST", "commands/continue", json=asked))
        return int(answer["status"])

    def _send(self) -> Answer:
        files = self._attachments.files
        command = {"arguments": self._arguments, "variables": self._attachments.variables, "file_names": list(files)}
        parts = [("command", (None, json.dumps(command | {"is_screen": terminal().is_screen()}).encode()))]
        self._give_up_if_unsent()
        return self._console.call(
            "POST",
            "commands",
            files=[*parts, *(("files", ("file", data)) for data in files.values())],
            headers={"Idempotency-Key": uuid.uuid4().hex},
            before_retry=self._give_up_if_unsent,
        )

    def _give_up_if_unsent(self) -> None:
        """Once it may have arrived, only the answer tells which job to stop."""
        if self.interrupted.is_set() and not self._console.may_have_arrived:
            raise KeyboardInterrupt

    def _shown(self, answer: Answer) -> Answer:
        try:
            pieces = msgspec.convert(answer["output"], list[Piece])
        except (msgspec.ValidationError, KeyError, TypeError):
            raise CannotMeasure("The console's answer cannot be read. Install its release of tailtuner.") from None
        for piece in pieces:
            if isinstance(piece, Content) and piece.name and piece.name not in written_by(self._options):
                raise CannotMeasure(f"The console sent a file for {piece.name!r}, which the command does not name.")
            terminal().show(piece)
        return answer

    def _follow(self, job: dict[str, Any]) -> None:
        path, after, is_stopping, said = f"jobs/{job['job']}", job["after"], False, ""
        began_at = time.monotonic()
        with displaying(job["title"], job["length_s"]) as display:
            while True:
                try:
                    if self.interrupted.is_set() and not is_stopping:
                        is_stopping = bool(self._console.call("POST", f"{path}/stop"))
                    news = self._console.call("GET", f"{path}/events", params={"after": after})
                except (CannotMeasure, BadInput) as error:
                    raise CannotMeasure(f"{error} {job['title']} may still be going on there.") from None
                for event in news["events"]:
                    display.show(event["kind"], event["data"])
                    after = event["sequence"]
                if news["ended"]:
                    return
                if (delay := _delay(news, time.monotonic() - began_at)) not in ("", said):
                    display.show("phase", {"text": (said := delay)})
                if not news["more"]:
                    time.sleep(_POLL_S)


def _delay(news: dict[str, Any], waited_s: float) -> str:
    if news["waiting_for"]:
        return f"Waiting for the target, which {news['waiting_for']} is using"
    is_stranded = news["lacks_worker"] and waited_s > _WORKER_PATIENCE_S
    return "Waiting for a worker: none serves this target's queue" if is_stranded else ""


def _download(console: Connection, options: Namespace) -> int:
    asked = {"format": records_format(options), "with_warmup": options.with_warmup}
    response = console.send("GET", f"runs/{options.run}/records", params=asked, stream=True)
    try:
        with contextlib.closing(response), opened_for_writing(options.output) as file:
            file.writelines(response.iter_bytes())
    except httpx.TransportError:
        raise CannotMeasure("The console went away, so the records are cut short. Export them again.") from None
    return 0
