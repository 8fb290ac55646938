import json

import pytest

from tests.support.emulators import EMULATOR


def test_a_trace_replays_its_window_at_its_speed_with_shared_blocks(tailtuner, serve, tmp_path):
    rows = [
        {"timestamp": 2000 * n, "input_length": 600, "output_length": n + 1, "hash_ids": [0, n + 1]} for n in range(6)
    ]
    (trace := tmp_path / "trace.jsonl").write_text("\n".join(map(json.dumps, rows)))
    server = serve()
    report = tailtuner.json(f"bench --url {server.url} --trace {trace} --speed 10 --from 2 --to 9")
    assert [request.body["max_tokens"] for request in server.requests] == [2, 3, 4, 5]
    assert report["offered_rps"] == pytest.approx(5)
    words = [request.prompt.split() for request in server.requests]
    assert (len({tuple(each[:512]) for each in words}), len({tuple(each[512:]) for each in words})) == (1, 4)


@pytest.mark.parametrize("owner", ["vllm", "someone else"])
def test_own_prompts_never_meet_an_earlier_pass_in_the_cache(tailtuner, serve, tmp_path, owner):
    (prompts := tmp_path / "prompts.txt").write_text("Why is the sky blue?\nName a river.\n")
    server = serve(routes={"/v1/models": {"data": [{"id": "m", "owned_by": owner}]}})
    for _ in range(2):
        tailtuner.json(f"bench --url {server.url} --prompts {prompts} --concurrency 1 --requests 4 --warmup 0 --seed 1")
    assert len({(each.prompt, each.body.get("cache_salt")) for each in server.requests}) == 8
    assert sum(each.prompt.endswith("Name a river.") for each in server.requests) == 4
    assert {"cache_salt" in each.body for each in server.requests} == {owner == "vllm"}


@pytest.mark.slow
def test_a_sweep_finds_the_knee_and_its_runs_compare_and_export(tailtuner, tmp_path):
    sweep = tailtuner.json(
        f"sweep --launch '{EMULATOR} --max-num-seqs 4' --concurrency 1,4,32 --duration 1.5 --warmup 0.5 "
        "--prompt-tokens 8 --output-tokens 16 --slo e2e:p50<=400ms"
    )
    _, at_knee, past_it = (point["run"] for point in sweep["points"])
    assert (sweep["knee"]["load"], sweep["restarts"]) == (4, 1)
    figures = {row["label"]: row["cells"] for row in tailtuner.json(f"compare {at_knee} {past_it}")["figures"]}
    assert figures["p50 e2e"][1]["exceeds_noise"]
    assert tailtuner.run(f"export {past_it} --output {tmp_path}/run.csv").returncode == 0
    assert (
        tailtuner.json(f"workload {tmp_path}/run.csv")["requests"] == sweep["trials"][2]["report"]["requests"]["sent"]
    )


@pytest.mark.shared_data
def test_a_vllm_bench_result_imports_with_its_own_figures(tailtuner, shared):
    path = shared / "captures/vllm/bench-serve-result.json"
    theirs, (ours,) = json.loads(path.read_text()), tailtuner.json("import", path)["runs"]
    assert ours["e2e_ms"]["p99"] == pytest.approx(theirs["p99_e2el_ms"])
    assert ours["throughput_rps"] == pytest.approx(theirs["request_throughput"], rel=0.01)


def test_an_import_counts_requests_that_never_answered_and_prints_every_note(tailtuner, tmp_path):
    rows = [f"{n},,,100,0,x" if n % 6 == 5 else f"{n},0.1,1.0,100,20,x" for n in range(120)]
    (results := tmp_path / "results.csv").write_text(
        "\n".join(["start_s,ttft_s,e2e_s,prompt_tokens,output_tokens,pod", *rows, "?,0.1,1.0,100,20,x"])
    )
    result = tailtuner.run(f"import {results} --slo 'e2e:p95<=2s'")
    assert result.returncode == 99
    for words in ("Misses SLO", "20 failed", "20 requests have no latency", "Skipped 1 of", "ignored: 'pod'"):
        assert words in " ".join(result.stdout.split())
