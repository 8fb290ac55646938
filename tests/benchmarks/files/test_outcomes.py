"""However a results file says that a request failed, it counts against the SLO, and a success counts for it."""

import io
import json

import pytest

from benchmarks.errors import BadInput
from benchmarks.files.run_files import read_runs
from tests.support.measuring import report_of

GOOD = {"ttft_s": 0.1, "e2e_s": 1.0, "prompt_tokens": 100, "output_tokens": 20}


def imported(odd, usual=None, *, every=6, as_json=False, slo="e2e:p95<=2s"):
    """120 rows, of which every sixth is the odd one."""
    rows = [{"start_s": n} | GOOD | (usual or {}) | (odd if n % every == every - 1 else {}) for n in range(120)]
    lines = (
        map(json.dumps, rows) if as_json else (",".join(map(str, row)) for row in [rows[0], *map(dict.values, rows)])
    )
    (run,) = read_runs(io.BytesIO("\n".join(lines).encode()))
    return report_of(run.records, slo, load=run.load, skipped_rows=run.skipped_rows), " ".join(run.notes)


def assert_twenty_failed(report):
    assert (report["verdict"], report["requests"]) == (
        "missed",
        {"sent": 120, "ok": 100, "failed": 20, "unfinished": 0},
    )


@pytest.mark.parametrize("nothing", ["", "NaN", "null", "N/A", "-", "timeout", "inf", "-1", "0"])
@pytest.mark.parametrize("status", [{}, {"status": 200}])
def test_a_request_with_no_latency_failed(nothing, status):
    report, notes = imported({"ttft_s": nothing, "e2e_s": nothing, "output_tokens": nothing}, status)
    assert_twenty_failed(report)
    assert "20 requests have no latency or no output, and count as failed" in notes


@pytest.mark.parametrize("odd", [{"e2e_s": None}, {"output_tokens": 0}, {"ttft_s": None, "output_tokens": None}])
def test_a_request_with_no_end_or_no_output_failed(odd):
    assert_twenty_failed(imported(odd, as_json=True)[0])


@pytest.mark.parametrize("as_json", [False, True])
@pytest.mark.parametrize(
    ("column", "good", "bad"),
    [
        ("success", True, False),
        ("Success", "WAHR", "FALSCH"),
        ("ok", 1, 0),
        ("is_success", "yes", "No"),
        ("failed", 0.0, 1.0),
        ("is_error", False, True),
        ("timedOut", "", "TRUE"),
        ("error", "None", "Connection reset"),
        ("error", False, True),
        ("error_message", "nan", "boom"),
        ("error_code", 0, 14),
        ("status", 201, 503),
        ("status", "200 OK", "429 Too Many Requests"),
        ("status", 200.0, 0),
        ("status", "stop", "abort"),
        ("Status", "LENGTH", "Timeout"),
        ("status", "FINISHED_STOPPED", "FINISHED_ABORTED"),
        ("status", "Succeeded", "not ok"),
        ("status_code", 204, 302),
        ("status_code", "STATUS_CODE_OK", "STATUS_CODE_ERROR"),
        ("StatusCode", "Unset", "Error"),
        ("http_status", 200, 2000),
        ("stop_reason", "refusal", "refused"),
        ("result", "Drop the table.", "dropped"),
        ("finish_reason", "tool_calls", "error"),
        ("finish_reason", "a_new_reason", "Cancelled"),
        ("outcome", "success", "TIMED_OUT"),
        ("result", "The error in your code is that the loop never ends.", "failed"),
    ],
)
def test_each_way_of_saying_so_tells_failure_from_success(column, good, bad, as_json):
    assert_twenty_failed(imported({column: bad}, {column: good}, as_json=as_json)[0])
    assert imported({}, {column: good}, as_json=as_json)[0]["verdict"] == "met"


def test_one_column_that_says_failed_is_enough():
    report, _ = imported({"error": "The stream broke"}, {"status": 200, "success": True, "error": ""})
    assert report["errors"] == [{"kind": "error", "count": 20, "example": "The stream broke"}]


@pytest.mark.parametrize(("column", "odd"), [("status", 1), ("status_code", 0)])
def test_a_status_of_only_zeros_and_ones_is_not_guessed(column, odd):
    with pytest.raises(BadInput, match=f"column '{column}': .* Rename it to 'success'"):
        imported({column: odd}, {column: 0})


@pytest.mark.parametrize(
    "odd",
    [
        {"start_s": "?"},
        {"e2e_s": "1m30"},
        {"ttft_s": 5},
        {"prompt_tokens": "many"},
        {"e2e_s": ""},
        {"success": "1,more"},
    ],
)
def test_rows_that_cannot_be_read_may_have_been_late(odd):
    report, notes = imported(odd, {"success": True})
    assert (report["verdict"], report["within_slo"], report["requests"]["sent"]) == ("inconclusive", False, 100)
    assert "Skipped 20 of the file's rows" in notes
    assert imported(odd, {"success": True}, every=120)[0]["verdict"] == "met"


@pytest.mark.parametrize(
    ("slo", "verdict"), [("e2e:p95<=2s", "met"), ("ttft:p95<=2s", "inconclusive"), ("tpot:p95<=2s", "inconclusive")]
)
@pytest.mark.parametrize("nothing", ["", 0])
def test_a_reply_with_no_ttft_counts_for_e2e_alone(slo, verdict, nothing):
    report, notes = imported({"ttft_s": nothing}, slo=slo)
    assert (report["verdict"], report["requests"]["ok"], report["ttft_ms"]["count"]) == (verdict, 120, 100)
    assert "20 requests have no TTFT" in notes
