"""The prefix cache's hit rate on a real vLLM server, and the memory that long sessions take."""

import json
import os
import select
import tempfile
from pathlib import Path
from random import Random

import httpx

from benchmarks.engines.catalog import VLLM
from benchmarks.engines.command import parse_command
from benchmarks.files.workload_files import read_workload_file
from benchmarks.launchers.local import LocalLauncher
from benchmarks.prometheus import samples_named
from benchmarks.reports.wording import warns
from benchmarks.workloads.spec import Workload
from tests.perf.rig import ON_CLIENT_CORE, resident_mb, timed_server
from tests.support.commands import Tailtuner
from tests.support.measuring import measured
from tests.support.real_vllm import vllm_command, vllm_program

CONTEXT = 2048
SESSIONS, TURNS, LONG_PROMPT_TOKENS = 500, 3, 100_000
WEKA = Path(os.environ.get("TAILTUNER_SHARED_DATA", "")) / "data/sessions/weka_sessions.jsonl"
TOPICS = ("rivers", "bridges", "winter", "music", "trains", "forests")


def measure():
    with tempfile.TemporaryDirectory() as name:
        yield from memory(Path(name))
        yield from hit_rates(Path(name))


def hit_rates(folder):
    if not vllm_program():
        yield "Hit rates on vLLM", "not run: set TAILTUNER_TEST_VLLM", "", None
        return
    command = parse_command(vllm_command().replace("--max-model-len 512", f"--max-model-len {CONTEXT}"))[0]
    launcher = LocalLauncher(engine=VLLM, command=command, start_timeout_s=600)
    try:
        url = launcher.start({"max_num_seqs": 8}, lambda: False).url
        for case in (_synthetic, _conversations, _blocks, *[_weka] * WEKA.exists()):
            yield _hit_rate(url, *case(folder))
        if not WEKA.exists():
            yield "Hit rate, Weka's agent sessions", "not run: set TAILTUNER_SHARED_DATA", "", None
    finally:
        launcher.stop()


def _hit_rate(url, what, workload, load, reuse_in):
    """By vLLM's own counters, which the report must agree with."""
    before = _counters(url)
    report, records = measured(url, workload=workload, **load)
    hits, queries = (now - then for now, then in zip(_counters(url), before, strict=True))
    cache, reuse, rate = report["prefix_cache"], reuse_in(records), hits / queries
    block, total = cache["block_tokens"], sum(prompt for prompt, _ in reuse)
    allowed = sum(min(kept, prompt - 1) // block * block for prompt, kept in reuse) / total
    text = (
        f"{rate:.1%} of {queries:,.0f} tokens; {sum(kept for _, kept in reuse) / total:.1%} are reusable, and blocks "
    )
    text += f"of {block} allow {allowed:.1%}. The report says {cache['hit_rate']:.1%}; {records.failed.sum()} failed"
    is_whole = records.ok.sum() == len(records) == len(reuse)
    is_close = abs(rate - allowed) <= 0.05 and abs(rate - cache["hit_rate"]) <= 0.01
    return f"Hit rate, {what}", text, "within 5 points", is_whole and is_close


def _counters(url):
    names = ["vllm:prefix_cache_hits_total", "vllm:prefix_cache_queries_total"]
    samples = samples_named(httpx.get(f"{url}/metrics", trust_env=False).text, names)
    return [sum(each.value for each in samples if each.name == name) for name in names]


# Each case gives a function for every request's prompt tokens and reusable tokens. None uses the records' own count.


def _synthetic(folder):
    workload = Workload(prompt_tokens="360", output_tokens="48", shared_prefix_tokens=300, turns="4")
    later = [(360 + 108 * turn, 300 + 108 * turn) for turn in (1, 2, 3)]
    reuse = [(360, 0), *[(360, 300)] * 5, *later * 6]
    return "synthetic sessions", workload, {"concurrency": 3, "requests": 24, "warmup_s": 0}, lambda _: reuse


def _conversations(folder):
    def messages(topic):
        for turn in range(4):
            yield {"role": "assistant", "content": "This recorded reply is not the server's."}
            yield {"role": "user", "content": f"On {topic}, part {turn}: write a long story about them. " * 6}

    def reuse_in(records):
        columns = (records[name].tolist() for name in ("session", "turn", "prompt_tokens", "output_tokens"))
        counts = {(session, turn): sizes for session, turn, *sizes in zip(*columns, strict=True)}
        return [(sizes[0], sum(counts.get((session, turn - 1), ()))) for (session, turn), sizes in counts.items()]

    data = _read(folder, [{"messages": list(messages(topic))[1:]} for topic in TOPICS], expect="prompts")
    workload = Workload(data=data, output_tokens="64", turns="4")
    return "conversations", workload, {"concurrency": 3, "requests": 4 * len(TOPICS)}, reuse_in


def _blocks(folder):
    rng, prompts = Random(0), [[0]]
    for row in range(1, 24):
        prompts.append([*rng.choice(prompts)[: rng.randrange(1, 150)], *range(row * 100, row * 100 + 40)])
    rows = [
        {"timestamp": 1500 * row, "input_length": 512 * len(ids), "output_length": 200, "hash_ids": ids}
        for row, ids in enumerate(prompts)
    ]
    workload = Workload(data=_read(folder, rows), scale_to_tokens=CONTEXT // 2)
    sessions = [[(row["input_length"], row["output_length"], row["hash_ids"]) for row in rows]]
    return "a scaled trace in Mooncake's layout", workload, {}, lambda _: _scaled_reuse(sessions, 512, CONTEXT // 2)


def _weka(folder):
    lines = map(json.loads, WEKA.read_text().splitlines())
    sessions = [[(each["in"], each["out"], each["hash_ids"]) for each in line["requests"]] for line in lines]
    workload = Workload(data=read_workload_file(WEKA).data, scale_to_tokens=CONTEXT, think_time="0")
    load = {"concurrency": 4, "requests": sum(map(len, sessions))}
    return "Weka's agent sessions, scaled", workload, load, lambda _: _scaled_reuse(sessions, 64, CONTEXT)


def _scaled_reuse(sessions, block_tokens, context):
    factor = 0.97 * context / max(prompt + output for session in sessions for prompt, output, _ in session)
    reuse = []
    for session in sessions:
        for turn, (prompt, _, ids) in enumerate(session):
            shared = (len(os.path.commonprefix([ids, each[2]])) for each in session[:turn])  # noqa: RUF071
            reuse.append((round(prompt * factor), round(max(shared, default=0) * block_tokens * factor)))
    return reuse


def _read(folder, rows, expect="trace"):
    return read_workload_file(_written(folder, rows), expect=expect).data


def _written(folder, rows):
    (path := folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def memory(folder):
    """All 500 begin at once, and a reply lasts so long that they are all in flight together."""
    sizes = [LONG_PROMPT_TOKENS + 1024 * turn for turn in range(TURNS)]
    turns = [
        {"t": 9 * turn, "think_time": 2, "in": size, "out": 16, "hash_ids": list(range(size // 64))}
        for turn, size in enumerate(sizes)
    ]
    sessions = (
        {"id": str(each), "block_size": 64, "hash_id_scope": "local", "requests": turns} for each in range(SESSIONS)
    )
    tailtuner, peak_mb, path = Tailtuner(folder / "home"), 0, _written(folder, sessions)
    with timed_server(first_ms=5000) as (url, _):
        process = tailtuner.start(f"bench --url {url} --trace {path} --json", prefix=ON_CLIENT_CORE)
        while process.poll() is None and not select.select([process.stdout], [], [], 0.05)[0]:
            peak_mb = max(peak_mb, resident_mb(process))
        report = json.loads(process.communicate()[0])
    completed = report["sessions"]["completed"]
    text = f"{peak_mb:,.0f} MB, with {completed} completed"
    what = f"Memory of {SESSIONS} sessions with prompts of {LONG_PROMPT_TOKENS:,} tokens"
    yield what, text, "under 1,000 MB", peak_mb < 1000 and completed == SESSIONS
    delay_ms, is_told = report["client"]["own_delay_ms"]["p99"], warns(report, "client_limited")
    yield "Our own delay in that burst, p99", f"{delay_ms:,.0f} ms", "small, or a warning", is_told or delay_ms < 50
