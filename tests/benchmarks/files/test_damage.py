"""However a file is damaged, it is read or refused with a message."""

import io
import json
from contextlib import suppress

from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.errors import BadInput
from benchmarks.files.description import describe
from benchmarks.files.run_files import read_runs
from benchmarks.files.workload_files import read_workload_file

SAMPLES = [
    "TIMESTAMP,ContextTokens,GeneratedTokens\n2024-01-31 18:17:03.97,480,10\n2024-01-31 18:17:04.03,318,8\n",
    "date;time;in;out\n31/01/2024;6:17:03 PM;1.200;3\n01/02/2024;18:17:04,5;30;4\n",
    "start_s,ttft_s,e2e_s,in,out,status,rate,sent_s\n0,0.1,0.5,3,4,ok,2,0\n1.5,,,3,0,timeout,2.5,1.5\n",
    '{"timestamp": 0, "input_length": 600, "output_length": 5, "hash_ids": [0, 1]}\n' * 2,
    '[{"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 5}, {"prompt": "Yes", "cohort": "a"}]',
    '{"ttfts": [0.1, 0.2], "itls": [[0.1], []], "input_lens": [3, 4], "output_lens": [2, 1], "duration": 2}',
    'start_s,ttft_s,e2e_s,in,out,gaps_s,max_itl_s,session,turn\n0,0.1,0.5,3,4,"[[0.1,2],0.2]",0.2,a,1\n',
    '{"metadata": {"request_start_ns": 1e18, "request_end_ns": 1e18, "turn_index": 1}, "error": {"code": 503}, '
    '"metrics": {"inter_chunk_latency": {"value": [1, 2], "unit": "ms"}}}',
    '{"benchmarks": [{"end_time": 9, "args": {"strategy": {"rate": 2}}, "requests": {"successful": '
    '[{"start_time": 1, "end_time": 2, "output_tokens": 3, "info": {"turn_index": 1}}]}}]}',
]
PIECES = [*'",;.:-\n\t []{}09#', "", "\\ud800", "null", "NaN", "1e308", "9" * 30, "é", "²", "true"]


@settings(max_examples=600)
@given(st.sampled_from(SAMPLES), st.randoms(use_true_random=False))
def test_a_damaged_file_never_crashes_a_reader(text, rng):
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(len(text))
        text = text[:at] + rng.choice(PIECES) + text[at + rng.randrange(4) :]
    with suppress(BadInput):
        json.dumps(describe(read_workload_file(io.BytesIO(text.encode()))), allow_nan=False)
    with suppress(BadInput):
        for run in read_runs(io.BytesIO(text.encode())):
            run.records.encode()
