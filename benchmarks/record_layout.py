"""The row that describes one request. It has no imports, so that a load process starts fast."""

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
)
ROW_FORMAT = "<" + "".join(code for _, code in FIELDS)
MAX_LABELS = 2**16

UNFINISHED = "unfinished"
ONE_OF_MANY = "(one of many different messages)"  # Messages that hold a request id are all different.
