"""The row that describes one request. It needs no NumPy, so that a load process starts fast."""

from array import array
from collections.abc import Mapping
from math import expm1, log1p

# Times are seconds: `due`, `sent` and `ended` from the start of the run, `ttft` and `e2e` from `due`. NaN is "absent".
FIELDS = (
    ("due_s", "d"),
    ("sent_s", "d"),
    ("ended_s", "d"),  # The last token of a success; the moment that a failure showed.
    ("ttft_s", "d"),
    ("e2e_s", "d"),
    ("lag_s", "f"),  # How much of the latency may be the client's own doing.
    ("prompt_tokens", "i"),
    ("output_tokens", "i"),
    ("asked_prompt_tokens", "i"),
    ("asked_output_tokens", "i"),
    ("status", "H"),  # This and the next two index a table of labels, in which 0 is "": success, no error, no cohort.
    ("error", "H"),
    ("cohort", "H"),
    ("estimated", "?"),  # The server sent no usage, so the token counts are ours.
    ("burst_tokens", "i"),  # Later tokens that arrived together with the first, so that no gap between them was seen.
    ("max_itl_s", "f"),  # The longest gap between two chunks of output.
    ("stall_ended_s", "f"),  # When that gap ended, from `due`.
    ("gap_lag_s", "f"),  # How much of a gap may be the client's own doing: it read several chunks at once, late.
    ("choices", "B"),  # How many the reply held, if its request asked for several. Its tokens are those of all.
    ("gaps_at", "I"),  # Where the histogram of its gaps begins, in a table that the rows share...
    ("gap_bins", "H"),  # ...and how many entries it has there.
    ("session", "i"),  # 0 outside a session, as are the next two.
    ("turn", "H"),  # From 1.
    ("turns", "H"),  # How many its session was to have.
    ("reusable_tokens", "i"),  # The start of its prompt that an earlier request or reply held too.
    ("cached_tokens", "i"),  # What the server says that it found in its cache.
)
ROW_FORMAT = "<" + "".join(code for _, code in FIELDS)
MAX_LABELS = 2**16

BURST_GAP_S = 0.0002  # Chunks as close as this were held back together, not generated one after the other.
NOT_KNOWN = -1  # In `reusable_tokens` and `cached_tokens`.

# A gap's bin is 1% of (the gap + 5 ms) wide, so a reply of any length needs a bounded number of them.
GAP_KNEE_S, GAP_BINS_PER_E = 0.005, 100
GAP_COUNT_BITS = 20  # An entry of a histogram has its bin above these, and its count in them.
MAX_GAP_COUNT, GAP_BINS = 2**GAP_COUNT_BITS - 1, 2 ** (32 - GAP_COUNT_BITS)

UNFINISHED = "unfinished"
ONE_OF_MANY = "(one of many different messages)"  # Messages that hold a request id are all different.


def gap_bin(gap_s: float) -> int:
    return int(GAP_BINS_PER_E * log1p(gap_s / GAP_KNEE_S))


def gap_at_s(place: float) -> float:
    """The inverse of `gap_bin`: a whole number gives where that bin begins."""
    return GAP_KNEE_S * expm1(place / GAP_BINS_PER_E)


def pack_gaps(counts: Mapping[int, int]) -> bytes:
    """One reply's histogram, from the number of its gaps in each bin."""
    return array("I", [each << GAP_COUNT_BITS | min(count, MAX_GAP_COUNT) for each, count in counts.items()]).tobytes()
