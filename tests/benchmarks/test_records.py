import base64
import zlib

import msgspec
import numpy as np
import pytest

from benchmarks.errors import BadInput
from benchmarks.records import Records
from tests.support.measuring import records_of
from tests.support.stalling import records_with

# Written by format 1. Every later release must go on reading it.
FORMAT_1_CHUNK = (
    "eAF1ULEOgjAQLcbBxMVPISbOfAqp9hBDoU17nR3cHdx0cqHowOTk5sCH8BmOloDCIC95yd17eXeXO9hIqJSiZzldA9en6y1GlOHK"
    "94uN4CbN9DFnBkJdLUiHy7nBM7AaMvxnFJAxYL1TB78IYjSIvIJ25Hufw3Kwo+51Trdu0Oy7u5RKpBJDFAlkTmfOaFgKg9L0+txp"
    "DR9UJ+6UkVTnjmStRopGV1NCPJKDUkI1NSF2I2KhsG3uoHHnPgismhDyAZMdbdM="
)


def test_a_chunk_of_format_1_opens():
    records = Records.decode(base64.b64decode(FORMAT_1_CHUNK))
    assert records["e2e_s"][0] == 0.5
    assert records["output_tokens"].tolist() == [11, 11]
    assert [records.labels[status] for status in records["status"]] == ["", "http_500"]


def test_a_chunk_keeps_every_bit():
    records = records_of([0.123456789012, np.nan, 7])
    assert Records.decode(records.encode()).rows.tobytes() == records.rows.tobytes()


def test_a_chunk_from_a_later_release_is_refused():
    chunk = zlib.compress(msgspec.msgpack.encode({"format": 99, "labels": [], "columns": {}}))
    with pytest.raises(BadInput, match="newer tailtuner"):
        Records.decode(chunk)


def test_joining_orders_by_due_time_and_merges_labels():
    late = Records.from_columns(labels=("", "timeout"), due_s=[2.0], status=[1])
    early = Records.from_columns(labels=("", "empty", "timeout"), due_s=[1.0, 3.0], status=[1, 2])
    joined = Records.join([late, early])
    assert [joined.labels[status] for status in joined["status"]] == ["empty", "timeout", "timeout"]


def test_a_chunk_of_format_1_has_no_gaps_and_no_cache_counts():
    records = Records.decode(base64.b64decode(FORMAT_1_CHUNK))
    assert (records.unmeasured("itl")[0], records.unmeasured("max_itl")[0]) == (True, True)
    assert (records["cached_tokens"][0], records["reusable_tokens"][0], records["session"][0]) == (-1, -1, 0)


def test_each_row_keeps_its_gaps_through_joining_selecting_and_storing():
    gaps_s = np.random.default_rng(1).lognormal(-4, 1, (6, 20))
    whole = records_with(gaps_s)
    joined = Records.join([whole.where(np.array([5, 1, 3])), whole.where(np.array([4, 0, 2]))])
    stored = Records.decode(joined.where(slice(2, 5)).encode())
    assert np.array_equal(stored.gaps(), records_with(gaps_s[2:5]).gaps())
