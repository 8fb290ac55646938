"""How much a file may hold. Anything beyond is refused before it can fill the memory."""

from benchmarks.units import DAY_S

MAX_FILE_BYTES = 512 * 2**20  # Also after gunzip.
MAX_LINE_BYTES = 8 * 2**20
MAX_ROWS = 5_000_000
MAX_PROMPTS = 1_000_000
MAX_COLUMNS = 1_000
MAX_COHORTS = 1_000
MAX_COHORT_CHARS = 200
MAX_RUNS = 1_000
MAX_SPAN_S = 400 * DAY_S
