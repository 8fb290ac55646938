"""The real vLLM runs in the outside data, as a twin takes them."""

import json

import numpy as np

from benchmarks.files.run_files import read_runs
from benchmarks.records import Records
from benchmarks.workloads.spec import Load
from tuner.twin.stretch import Observed


def gpu_run(folder):
    """The run, which names no knob, and the knobs that it was made with."""
    rows = [json.loads(line) for line in (folder / "requests.jsonl").read_text().splitlines()]
    rows.sort(key=lambda row: row["queued_ts"])
    queued_s, first_s, last_s, prompts, outputs = (
        np.array([row[name] for row in rows])
        for name in ("queued_ts", "first_token_ts", "last_token_ts", "input_toks", "output_toks")
    )
    records = Records.from_columns(
        due_s=queued_s - queued_s[0],
        ttft_s=first_s - queued_s,
        e2e_s=last_s - queued_s,
        prompt_tokens=prompts,
        output_tokens=outputs,
    )
    flags = json.loads((folder / "meta.json").read_text())["engine_kwargs"]
    knobs = {name: flags[name] for name in ("max_num_seqs", "max_num_batched_tokens")}
    return Observed(name=folder.name, records=records, load=Load(requests=len(rows)), knobs={}), knobs


def cpu_sweep(shared):
    """By max_num_seqs and concurrency."""
    cells = {
        (run.knobs["max_num_seqs"], run.knobs["concurrency"]): run
        for run in read_runs(shared / "captures/vllm/sweep.csv")
    }
    return {
        cell: Observed(name=f"cell {cell}", records=run.records, load=run.load, knobs=run.knobs)
        for cell, run in cells.items()
    }
