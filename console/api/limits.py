"""How large and how frequent calls may be. The settings import this, so it stays light."""

import os

from benchmarks.errors import BadInput
from benchmarks.files.options import MAX_FILE_BYTES

MOST_BODY_BYTES = 5 * 2**19  # As for a page's form.
MOST_UPLOAD_BYTES = MAX_FILE_BYTES + MOST_BODY_BYTES
MOST_ITEMS = 200
MOST_EVENTS = 1000


def calls_per_minute() -> int:
    text = os.environ.get("TAILTUNER_API_CALLS_PER_MINUTE", "").strip() or "1200"
    if not (text.isascii() and text.isdecimal() and int(text) > 0):
        raise BadInput(f"TAILTUNER_API_CALLS_PER_MINUTE is {text!r}. Give a whole number above 0.")
    return int(text)
