"""A job's events on standard error, wherever the job runs."""

import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from rich.console import Console
from rich.live import Live
from rich.text import Text

from benchmarks.reports.wording import format_rate
from benchmarks.units import format_ms, format_span

_PLAIN_INTERVAL_S = 5.0  # Between lines in a log, where nothing can be redrawn.


@contextmanager
def on_interrupt(stop: Callable[[], None]) -> Iterator[None]:
    def handle(number: int, frame: FrameType | None) -> None:
        stop()
        signal.signal(number, signal.SIG_DFL)  # A second one ends us at once, and our children follow.

    before = {number: signal.signal(number, handle) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


@contextmanager
def displaying(title: str, total_s: float | None) -> Iterator["Display"]:
    console = Console(stderr=True, highlight=False, soft_wrap=True)
    with Live(console=console, transient=True, auto_refresh=False, redirect_stdout=False) as live:
        display = Display(live, total_s)
        display.show("phase", {"text": title})
        yield display


class Display:
    def __init__(self, live: Live, total_s: float | None) -> None:
        self._live, self._total_s = live, total_s
        self._ended = self._errors = 0
        self._printed_at_s, self._began_at = 0.0, time.monotonic()

    def show(self, kind: str, data: dict[str, Any]) -> None:
        if kind == "trial":
            self._ended = self._errors = 0
        elif kind == "tick":
            self._tick(data)
        elif kind == "progress":
            self._redraw(f"{data['share']:.0%} | {data['text']}", time.monotonic() - self._began_at)
        elif "text" in data:
            self._live.console.print(Text(data["text"], style="dim" if kind == "phase" else ""))

    def _tick(self, point: dict[str, Any]) -> None:
        self._ended, self._errors = self._ended + point["ended"], self._errors + point["errors"]
        clock = format_span(round(point["time_s"]))
        if self._total_s:
            clock += f" of {format_span(self._total_s)}" if round(point["time_s"]) <= self._total_s else ", finishing"
        if "left_s" in point:
            clock += f", {format_span(point['left_s'])} left"
        p50, _, p99 = point["e2e"] or (None, None, None)
        line = (
            f"{clock} | {self._ended:,} ended, {self._errors:,} failed, {point['in_flight']:,} in flight | "
            f"e2e p50 {format_ms(p50)}, p99 {format_ms(p99)} | goodput {format_rate(point['goodput_rps'])}"
        )
        self._redraw(line, point["time_s"])

    def _redraw(self, line: str, time_s: float) -> None:
        if self._live.console.is_terminal:
            self._live.update(Text(line), refresh=True)
        elif time_s - self._printed_at_s >= _PLAIN_INTERVAL_S:
            self._printed_at_s = time_s
            self._live.console.print(Text(line))
