"""Exit statuses, which tell "too slow" from "could not measure"."""

COULD_NOT_MEASURE = 1
BAD_INPUT = 2
INTERRUPTED = 130  # Only before a job has begun; a job that is stopped ends as could-not-measure or inconclusive.
BY_VERDICT = {None: 0, "met": 0, "inconclusive": 98, "missed": 99}
