import gzip
import hashlib
import io
from datetime import datetime, timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.errors import BadInput
from benchmarks.files import delimited, document, json_rows
from benchmarks.files.options import ReadOptions
from benchmarks.files.workload_files import read_workload_file

HEADER = "timestamp,prompt_tokens,output_tokens\n"
CLEAN = HEADER + "10,1200,5\n10.25,30,6\n12.5,40,2500\n"
REQUESTS = [(0, 1200, 5), (0.25, 30, 6), (2.5, 40, 2500)]
OBJECTS = [f'{{"time_s": {start}, "input_tokens": {a}, "output_tokens": {b}}}' for start, a, b in REQUESTS]


def read(content, *, name="", expect=None, **options):
    data = content.encode() if isinstance(content, str) else content
    return read_workload_file(io.BytesIO(data), name=name, expect=expect, options=ReadOptions(**options))


def requests(content, **options):
    trace = read(content, **options).data
    return list(zip(trace.starts_s, trace.prompts, trace.outputs, strict=True))


def starts(*times, header="timestamp", **options):
    rows = "".join(f"{time};1;1\n" for time in times)
    return list(read(f"{header};prompt_tokens;output_tokens\n{rows}", **options).data.starts_s)


SAVED_AS = {
    "clean": CLEAN,
    "windows": b"\xef\xbb\xbf" + CLEAN.replace("\n", "\r\n").encode(),
    "old mac": CLEAN.replace("\n", "\r"),
    "utf-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "utf-16 without a mark": CLEAN.encode("utf-16-be"),
    "windows-1252": ("Requêtes\n" + CLEAN).encode("cp1252"),
    "gzip": gzip.compress(CLEAN.encode()),
    "spaces": CLEAN.replace(",", "   "),
    "title": "Requests, by time\nsep=,\n\n" + CLEAN,
    "empty rows and comments": CLEAN.replace("\n", "\n,,\n  \n# checked\n"),
    "totals": CLEAN + "Total,1270,2511\n",
    "totals labelled elsewhere": "who," + CLEAN.replace("\n1", "\nann,1") + "Total,32.75,1270,2511\n",
    "joined files": CLEAN.replace("12.5", HEADER + "12.5"),
    "any order": "Completion Tokens,ArrivalTime,INPUT_LEN\n2500,12.5,40\n5,10,1200\n6,10.25,30",
    "german": "Timestamp;Prompt tokens;Output tokens\n10;1.200;5\n10,25;30;6\n12,5;40;2.500\n",
    "french": "Timestamp;Prompt tokens;Output tokens\n10;1\u202f200;5\n10,25;30;6\n12,5;40;2\xa0500\n",
    "thousands commas": CLEAN.replace("1200", '"1,200"').replace("2500", "2.5E+03"),
    "unit in the name": "Time (ms),in,out\n0,1200,5\n250,30,6\n2500,40,2500\n",
    "row of units": HEADER + "[ms],tokens,tokens\n0,1200,5\n250,30,6\n2500,40,2500\n",
    "units in cells": HEADER + "0 ms,1200 tokens,5\n250 ms,30,6\n2.5 s,40,2500\n",
    "markdown": "| t | isl | osl |\n|---|---|---|\n| 0 | 1200 | 5 |\n| .25 | 30 | 6 |\n| 2.5 | 40 | 2500 |\n",
    "date apart": "date,time,in,out\n1/31/24,23:59:59,1200,5\n1/31/24,23:59:59.25,30,6\n2/1/24,0:00:01.5,40,2500",
    "json lines": "\n".join(OBJECTS),
    "json with stray commas": "// by hand\n" + ",\n".join(OBJECTS).replace("}", ",}"),
    "json array": "[" + ",".join(OBJECTS) + "]",
    "indented json": "\n".join(OBJECTS).replace("{", "{\n  ").replace(", ", ",\n  "),
    "openai usage": "\n".join(OBJECTS).replace('"input', '"usage": {"input').replace("}", "}}"),
}


@pytest.mark.parametrize("way", SAVED_AS)
def test_a_file_reads_the_same_however_it_was_saved(way):
    assert requests(SAVED_AS[way]) == REQUESTS
    assert read(SAVED_AS[way]).skipped == []


@pytest.mark.parametrize(
    "times",
    [
        ("2024-01-31 23:59:59.0000000", "2024-02-01 00:00:01.5000000"),
        ("2024-01-31T23:59:59Z", "2024-02-01T05:30:01.5+05:30"),
        ("31.01.2024 23:59:59", "01.02.2024 00:00:01,5"),
        ("1/31/24 11:59:59 PM", "2/1/24 12:00:01.5 AM"),
        ("2024/01/31 23:59:59 UTC", "2024/01/31 19:00:01.5 -0500"),
        ("Wed, 31 Jan 2024 23:59:59 GMT", "Thu, 01 Feb 2024 00:00:01.5 GMT"),
        ("Wed Jan 31 23:59:59 2024", "Thu Feb  1 00:00:01.5 2024"),
        ("January 31, 2024 23:59:59", "February 1, 2024 00:00:01.5"),
        ("31/Jan/2024:23:59:59 +0000", "01/Feb/2024:00:00:01.5 +0000"),
        ("01/02/2024 10:00:00", "01/02/2024 10:00:02.5"),
        ("10:00:00", "10:00:02.5"),
        (1706745599.1, 1706745601.6),
        (1706745599100, 1706745601600),
        (1706745599100000, 1706745601600000),
        (1706745599100000000, 1706745601600000000),
    ],
)
def test_times_are_read_in_any_spelling(times):
    assert starts(*times) == [0, 2.5]


@pytest.mark.parametrize(
    ("times", "line", "option", "expected"),
    [
        (("01/02/2024 10:00", "01/03/2024 10:00"), 2, {"date_order": "mdy"}, 86_400),
        (("01/02/2024 10:00", "01/03/2024 10:00"), 2, {"date_order": "dmy"}, 29 * 86_400),
        (("1.000", "1.250"), 2, {"decimal": "."}, 0.25),
        (("1,000", "1,025"), 2, {"decimal": "."}, 25),
        ((0, 1500), 3, {"time_unit": "ms"}, 1.5),
        ((45322.25, 45322.75), 3, {"time_unit": "s"}, 0.5),
    ],
)
def test_an_ambiguous_time_asks_for_the_option_that_settles_it(times, line, option, expected):
    with pytest.raises(BadInput, match=f"line {line}, column 'timestamp'") as refusal:
        starts(*times)
    assert [refusal.value.field] == list(option)
    assert starts(*times, **option) == [0, expected]


@pytest.mark.parametrize(
    ("times", "message"),
    [
        (("2024-01-31 10:00:00", "2024-01-31 10:00:01+01:00"), "line 3.*time zone"),
        (("13/01/2024 10:00", "01/14/2024 10:00"), "line 3.*month first, but line 2"),
        (("23:59:59", "00:00:01"), "line 3.*another day"),
        (("2024-01-30", "2024-01-31"), "line 2.*not a date with a time of day"),
        (("17:03.9", "17:04.0"), "line 2.*not a date with a time of day"),
        (("0.5", "1,5"), "line 3.*decimal comma, but line 2"),
        ((1706745599, 0, 1706745600), "line 4.*more than 400 days after line 3"),
    ],
)
def test_times_that_contradict_each_other_are_refused(times, message):
    with pytest.raises(BadInput, match=message):
        starts(*times)


def test_an_assumed_unit_is_noted():
    assert "read as seconds" in read(CLEAN).notes[0]
    assert read(CLEAN.replace("timestamp", "start_s")).notes == []


def test_skipped_rows_are_counted_by_reason():
    file = read(CLEAN + "13,0,0\n14,n/a,1\n\n15,-1,1\nsoon,1,1\n16,4,808,10\n17,1,1\n18,1,1\n")
    assert len(file.data) == 5
    assert file.skipped == [
        {"reason": "column 'output_tokens' is 0, as for a failed request", "count": 1, "first_line": 5},
        {"reason": "column 'prompt_tokens' is not a whole number of tokens", "count": 2, "first_line": 6},
        {"reason": "column 'timestamp' is not a time", "count": 1, "first_line": 9},
        {"reason": "the row has more cells than the header", "count": 1, "first_line": 10},
    ]


def test_prefix_blocks_follow_their_rows_through_sorting():
    file = read(
        '{"timestamp": 500, "input_length": 1100, "output_length": 1, "hash_ids": [0, 3, 4]}\n'
        '{"timestamp": 200, "input_length": 9, "output_length": 0, "hash_ids": [9]}\n'
        '{"timestamp": 0, "input_length": 600, "output_length": 1, "hash_ids": [0, 18446744073709551615]}\n'
    )
    assert (file.format, list(file.data.starts_s)) == ("Mooncake", [0, 0.5])
    assert [list(file.data.blocks_of(row)) for row in (0, 1)] == [[0, -1], [0, 3, 4]]


def blocked(*rows, more=""):
    line = '{{"timestamp": 0, "input_length": {}, "output_length": 1, "hash_ids": {}{}}}\n'
    return "".join(line.format(tokens, list(range(blocks)), more) for tokens, blocks in rows)


@pytest.mark.parametrize(
    ("content", "options", "size"),
    [
        (blocked((48, 3), (100, 7)), {}, 16),
        (blocked((10_099, 100), (9_901, 100)), {}, 100),
        (blocked((4096, 2), (5000, 3)), {}, 2048),
        (blocked((9000, 2), (600, 2)), {}, 512),  # The ids cover only the start of a prompt.
        (blocked((300, 3), more=', "block_size": 100'), {}, 100),
        (blocked((300, 3), (250, 3)), {"block_tokens": 100}, 100),
    ],
)
def test_the_size_of_blocks_is_given_or_inferred(content, options, size):
    assert read(content, **options).data.block_tokens == size


@pytest.mark.parametrize("options", [{}, {"block_tokens": 512}, {"block_tokens": 0}])
def test_a_doubtful_or_impossible_size_of_blocks_is_asked_for(options):
    with pytest.raises(BadInput, match=r"76 to 124 would fit.*--block-tokens"):
        read(blocked((300, 3), (250, 3)), **options)


def test_a_key_that_appears_late_stays_with_its_row(monkeypatch):
    monkeypatch.setattr(json_rows, "SLICE_ROWS", 2)
    trace = read("\n".join(OBJECTS).replace("2500", '2500, "cohort": "batch"')).data
    assert [trace.cohort_of(row) for row in range(3)] == ["", "", "batch"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "empty"),
        (HEADER, "no requests"),
        ("timestamp,prompt_tokens\n1,2\n", "line 1: no column is named for the output's tokens"),
        ("a,b,c\n1,2,3\n4,5,6\n", "Found 'a', 'b', 'c'"),
        ("2024-01-31 10:00:00,20,3\n", "add a header"),
        ("0.5 20 3\n", "add a header"),
        ('{"timestamp": 0, "input_length": 5}', "output's tokens"),
        ('{"timestamp": 0, "input_len', "line 1: the line is not valid JSON"),
        ("[" + ",".join(OBJECTS), "cut short"),
        (HEADER + "1,x,1\n2,x,1\n3,1,1\n", "line 2: column 'prompt_tokens'.*Only 1 of 3"),
        (HEADER + '1,"2,3\n4,5,6\n', "line 2: a quote"),
        ("time,time,in,out\n1,2,3,4\n", "two columns"),
        (CLEAN + "13,2000001,1\n", "line 5, column 'prompt_tokens'.*limit of 2,000,000"),
        ("t,in,out,cohort\n" + "".join(f"1,1,1,c{n}\n" for n in range(1001)), "line 1002.*1,000 cohorts"),
        (gzip.compress(CLEAN.encode(), mtime=0)[:-9], "damaged or cut short"),
        (b"PK\x03\x04rest", "Excel"),
        ("<!DOCTYPE html>\n<p>Sign in</p>", "web page"),
    ],
    ids=lambda value: ascii(value[:30]),
)
def test_a_broken_trace_is_refused_and_never_taken_for_prompts(content, message):
    with pytest.raises(BadInput, match=message):
        read(content)


@pytest.mark.parametrize(
    ("limit", "content", "message"),
    [
        ("MAX_FILE_BYTES", CLEAN * 50, "holds more than"),
        ("MAX_FILE_BYTES", gzip.compress(b"1" * 5000), "holds more than"),
        ("MAX_LINE_BYTES", CLEAN + "1" * 1001, "line 5: the line is longer"),
        ("MAX_ROWS", HEADER + "1,1,1\n" * 1001, "more than 1,000 rows"),
    ],
    ids=["size", "size after gunzip", "line", "rows"],
)
def test_a_file_beyond_a_limit_is_refused(monkeypatch, limit, content, message):
    monkeypatch.setattr(document, limit, 1000)
    with pytest.raises(BadInput, match=message):
        read(content)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(BadInput, match=r"absent\.csv: it cannot be read"):
        read_workload_file(tmp_path / "absent.csv")


@given(
    rows=st.lists(
        st.tuples(st.integers(0, 10**9), st.integers(1, 10**6), st.integers(1, 10**6)), min_size=1, max_size=9
    ),
    separator=st.sampled_from(",;\t|"),
    spelling=st.sampled_from(["%Y-%m-%dT%H:%M:%S.%f", "%d.%m.%Y %H:%M:%S.%f", "%m/%d/%Y %I:%M:%S.%f %p"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"]),
    slice_rows=st.integers(1, 10),
)
def test_any_table_reads_back_in_order_of_time(rows, separator, spelling, encoding, slice_rows):
    start = datetime(2024, 1, 13)
    lines = [f'{start + timedelta(milliseconds=ms):{spelling}}~"{a:,}"~{b}\n' for ms, a, b in rows]
    content = ("When it ran\nTime~Input tokens~Output tokens\n" + "".join(lines)).replace("~", separator)
    ordered = sorted(rows, key=lambda row: row[0])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(delimited, "SLICE_ROWS", slice_rows)
        found = requests(content.encode(encoding), decimal=".")
    assert found == [((ms - ordered[0][0]) / 1000, a, b) for ms, a, b in ordered]


def test_a_plain_trace_keeps_the_digest_that_format_1_gave_it():
    assert hashlib.sha256(read(CLEAN).packed()).hexdigest()[:16] == "e328ea27b0a26663"
