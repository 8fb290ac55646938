"""How a file is read: how much it may hold, and what its user says where it could be read in two ways."""

from typing import Literal

from benchmarks.options import Options, option
from benchmarks.units import DAY_S

TIME_UNITS = ("s", "ms", "us", "ns")

# Anything beyond these is refused before it can fill the memory.
MAX_FILE_BYTES = 512 * 2**20  # Also after gunzip.
MAX_LINE_BYTES = 8 * 2**20
MAX_ROWS = 5_000_000
MAX_PROMPTS = 1_000_000
MAX_COLUMNS = 1_000
MAX_COHORTS = 1_000
MAX_COHORT_CHARS = 200
MAX_TURNS = 65_535
MAX_RUNS = 1_000
MAX_SPAN_S = 400 * DAY_S


class ReadOptions(Options, frozen=True, kw_only=True):
    """None: the file has to settle it."""

    time_unit: str | None = option(choices=TIME_UNITS, group="reading", help="the unit of the file's times")
    date_order: Literal["dmy", "mdy"] | None = option(
        choices={"dmy": "Day first (dmy)", "mdy": "Month first (mdy)"},
        group="reading",
        help="whether dates begin with the day or the month",
    )
    decimal: Literal[".", ","] | None = option(
        choices={".": "Point: 1.5", ",": "Comma: 1,5"},
        group="reading",
        metavar="{. or ,}",
        label="Decimal mark",
        help="the file's decimal mark",
    )
    block_tokens: int | None = option(
        group="reading",
        metavar="N",
        help="how many tokens each of a trace's hash_ids stands for",
        label="Tokens in a prefix block",
    )


NO_OPTIONS = ReadOptions()
