"""What an experiment found, ready to store as JSON and to draw."""

from typing import Literal

import msgspec


class Column(msgspec.Struct, frozen=True, kw_only=True):
    key: str
    label: str
    unit: str = ""  # "ms", "req/s", "%" (values from 0 to 100), or none.


class VariantRow(msgspec.Struct, frozen=True, kw_only=True):
    variant: str
    verdict: str | None  # By the scenario's SLO; None without one.
    values: list[float | None]  # One for each column. None is "no data".


class VariantTable(msgspec.Struct, frozen=True, kw_only=True):
    columns: list[Column]
    rows: list[VariantRow]


class Series(msgspec.Struct, frozen=True, kw_only=True):
    name: str
    x: list[float | str]  # Text on a bar chart.
    y: list[float | None]
    reference: bool = False  # From a formula, and not simulated.


class SloLine(msgspec.Struct, frozen=True, kw_only=True):
    label: str
    y: float


class Chart(msgspec.Struct, frozen=True, kw_only=True):
    title: str
    kind: Literal["line", "bar"]
    x_title: str  # With its unit.
    y_title: str
    log_x: bool = False
    log_y: bool = False
    series: list[Series]
    slo_lines: list[SloLine] = []


class Findings(msgspec.Struct, frozen=True, kw_only=True):
    title: str
    about: str
    setup: str  # The engine and the traffic that were really used, in a sentence.
    reading: list[str]
    table: VariantTable
    charts: list[Chart]
    warnings: list[dict[str, str]]  # Each has a code and a message, as in a report.
    stopped: bool = False  # Then it holds only the variants that had finished.
