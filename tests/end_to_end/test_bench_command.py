import json
import signal

import pytest

from benchmarks.launchers.address import free_port
from tests.support.commands import descendants_once, living, read_until, wait_for
from tests.support.emulators import EMULATOR, running_emulator
from tests.support.scripted_server import steady

QUICK = "--concurrency 4 --warmup 0 --prompt-tokens 8 --output-tokens 2"


def test_json_has_the_published_keys_and_the_run_is_stored(tailtuner, serve):
    report = tailtuner.json(f"bench --url {serve().url} {QUICK} --requests 9")
    published = "run source verdict requests output_tokens ttft_ms tpot_ms e2e_ms throughput_rps goodput_rps attainment"
    assert {*published.split(), "energy", "errors", "warnings"} <= report.keys()
    assert {"mean", "p50", "p95", "p99", "max"} <= report["e2e_ms"].keys()
    assert (report["source"], report["verdict"], report["energy"], report["output_tokens"]) == (
        "measured",
        None,
        None,
        18,
    )
    assert [(each["run"], each["state"]) for each in tailtuner.json("runs")["runs"]] == [(report["run"], "completed")]


@pytest.mark.parametrize(
    ("requests", "limit", "status", "first_words"),
    [(320, "30s", 0, "✓ Meets SLO"), (20, "30s", 98, "? Inconclusive"), (2, "1ms", 99, "✗ Misses SLO")],
)
def test_the_exit_status_and_first_line_give_the_verdict(tailtuner, serve, requests, limit, status, first_words):
    result = tailtuner.run(f"bench --url {serve().url} {QUICK} --requests {requests} --slo e2e:p99<={limit}")
    assert (result.returncode, result.stdout.startswith(first_words)) == (status, True)


@pytest.mark.parametrize(
    ("flags", "status", "said"),
    [
        ("--url http://127.0.0.1:{dead}", 1, "Connection refused"),
        ("--url {url} --model llama", 2, "It serves: demo"),
        ("--url {url} --prompt-tokens 5000", 2, "--max-model-len"),
        ("--url {url} --slo fast", 2, "not an objective"),
        ("--target nowhere", 2, "tailtuner target add"),
        ("--launch 'no-such-vllm serve m'", 2, "was not found"),
        (f"--launch '{EMULATOR} --no-such-flag'", 1, "unrecognized arguments: --no-such-flag"),
    ],
)
def test_bad_input_gets_cause_and_remedy_and_no_json(tailtuner, emulator_url, flags, status, said):
    result = tailtuner.run(f"bench {QUICK} --json " + flags.format(url=emulator_url, dead=free_port()))
    assert (result.returncode, result.stdout) == (status, "")
    assert said in result.stderr


@pytest.mark.slow
def test_a_stored_key_works_and_is_nowhere_to_be_read(tailtuner):
    with running_emulator("--api-key", "sk-right-key") as url:
        wrong = tailtuner.run(f"bench --url {url} {QUICK} --api-key sk-wrong-key")
        tailtuner.json(f"target add gpu --url {url} --api-key sk-right-key --gpu-model L4")
        report = tailtuner.json(f"bench --target gpu {QUICK} --requests 4")
    assert (wrong.returncode, report["requests"]["ok"]) == (1, 4)
    assert "refused the API key" in wrong.stderr
    stored = b"".join(path.read_bytes() for path in tailtuner.home.rglob("*") if path.is_file())
    seen = stored + (wrong.stderr + tailtuner.run("target list --json").stdout).encode()
    assert b"sk-right-key" not in seen
    assert b"sk-wrong-key" not in seen


@pytest.mark.slow
def test_ctrl_c_reports_what_was_measured(tailtuner, serve):
    server = serve()
    process = tailtuner.start(f"bench --url {server.url} {QUICK} --duration 10m --json")
    wait_for(lambda: len(server.requests) > 20)
    process.send_signal(signal.SIGINT)
    report = json.loads(process.communicate()[0])
    assert (process.returncode, report["requests"]["ok"] > 15) == (98, True)


@pytest.mark.slow
def test_sigkill_leaves_no_process_and_keeps_the_records(tailtuner):
    process = tailtuner.start(f"bench --launch '{EMULATOR}' {QUICK} --duration 10m")
    children = descendants_once(process, "benchmarks.load")
    read_until(process, "in flight")
    process.kill()
    process.communicate()
    wait_for(lambda: not living(children), timeout_s=15)
    (run,) = tailtuner.json("runs")["runs"]
    assert (run["state"], run["requests"]["ok"] > 0) == ("failed", True)


@pytest.mark.slow
def test_a_server_that_dies_mid_run_fails_it_with_the_log(tailtuner):
    process = tailtuner.start(f"bench --launch '{EMULATOR}' {QUICK} --duration 10m")
    children = descendants_once(process, "benchmarks.load")
    next(each for each in children if "serve" in each.cmdline() and "-P" not in each.cmdline()).kill()
    assert "The end of its log:\nSimulated server" in process.communicate()[1]
    assert process.returncode == 1


@pytest.mark.slow
def test_too_few_file_descriptors_are_not_blamed_on_the_server(tailtuner, serve):
    line = f"bench --url {serve(steady(0.5)).url} --rate 200 --duration 1 --warmup 0 --slo e2e:p99<=600ms"
    report = tailtuner.json(line, prefix=["sh", "-c", 'ulimit -n 48; exec "$@"', "sh"], statuses=[98])
    assert report["errors"] == []
    assert "ran out of file descriptors" in report["warnings"][0]["message"]


@pytest.mark.slow
def test_a_starved_client_says_so(tailtuner, serve):
    server = serve()
    process = tailtuner.start(
        f"bench --url {server.url} --rate 100 --duration 3 --warmup 0 --slo ttft:p99<=200ms --json"
    )
    (load,) = descendants_once(process, "benchmarks.load")
    wait_for(lambda: server.requests)
    load.suspend()
    read_until(process, "in flight")
    load.resume()
    report = json.loads(process.communicate()[0])
    assert (process.returncode, report["warnings"][0]["code"]) == (98, "client_limited")
    assert report["ttft_ms"]["max"] > 1000
