import hashlib
import json
import shlex
import sys

import httpx
import psutil
import pytest

from benchmarks.engines.catalog import VLLM
from benchmarks.engines.command import parse_command
from benchmarks.errors import BadInput, ServerFailed, Stopped
from benchmarks.launchers.address import Address
from benchmarks.launchers.base import Placement
from benchmarks.launchers.local import LocalLauncher
from tests.support.commands import living
from tests.support.emulators import EMULATOR


def launcher_of(text, timeout_s=30):
    command, secrets = parse_command(text)
    return LocalLauncher(engine=VLLM, command=command, secrets=secrets, start_timeout_s=timeout_s)


def python(code):
    return shlex.join([sys.executable, "-c", code])


@pytest.mark.slow
def test_it_starts_on_loopback_with_the_knobs_and_a_restart_replaces_the_server():
    launcher = launcher_of(f"{EMULATOR} --host 0.0.0.0 --port 1 --max-num-seqs 2")
    try:
        first = launcher.start({"max_num_seqs": 3}, lambda: False)
        second = launcher.start({"max_num_seqs": 5}, lambda: False)
        assert httpx.get(f"{second.url}/server_info").json()["vllm_config"]["scheduler_config"]["max_num_seqs"] == 5
        assert "http://127.0.0.1" in launcher.log_tail()
        with pytest.raises(httpx.ConnectError):
            httpx.get(f"{first.url}/health")
    finally:
        launcher.stop()


def test_a_server_that_exits_gives_the_end_of_its_log_without_secrets():
    launcher = launcher_of(python("import sys; print('no GPU', sys.argv); sys.exit(3)") + " --api-key hunter22")
    with pytest.raises(ServerFailed, match=r"(?s)status 3.*no GPU") as failure:
        launcher.start({}, lambda: False)
    assert "hunter22" not in str(failure.value)


def test_a_secret_that_the_server_took_out_of_its_json_is_hidden_in_the_log():
    code = "import json, sys; sys.exit(str(json.loads(sys.argv[2])))"
    with pytest.raises(ServerFailed, match=r"\{'token': '\*\*\*'\}"):
        launcher_of(python(code) + """ --hf-overrides '{"token": "hunter22"}'""").start({}, lambda: False)


def test_the_cause_survives_a_long_traceback_after_it():
    launcher = launcher_of(python("print('torch.OutOfMemoryError: CUDA'); print('  frame\\n' * 99); exit(1)"))
    with pytest.raises(ServerFailed, match="OutOfMemoryError"):
        launcher.start({}, lambda: False)


def test_a_missing_program_is_named():
    with pytest.raises(BadInput, match=r"'no-such-vllm' was not found.*full path"):
        launcher_of("no-such-vllm serve m").start({}, lambda: False)


def test_the_server_gets_the_environment_without_our_secrets(monkeypatch):
    tokens = ("TAILTUNER_METRICS_TOKEN", "TAILTUNER_PROMETHEUS_TOKEN")
    for name in ("TAILTUNER_SECRET_KEY", "DATABASE_URL", *tokens, "HF_HOME"):
        monkeypatch.setenv(name, f"value-of-{name}")
    code = "import os; exit(str([v for v in os.environ.values() if v.startswith('value-of')]))"
    with pytest.raises(ServerFailed, match=r"\['value-of-HF_HOME'\]"):
        launcher_of(python(code)).start({}, lambda: False)


def test_a_server_that_never_gets_ready_times_out():
    with pytest.raises(ServerFailed, match="not ready after"):
        launcher_of(python("import time; time.sleep(60)"), timeout_s=0.5).start({}, lambda: False)


def test_stopping_ends_children_that_ignore_sigterm():
    child = "import signal, time; signal.signal(15, signal.SIG_IGN); print('deaf', flush=True); time.sleep(60)"
    launcher = launcher_of(python(f"import subprocess, sys; subprocess.run([sys.executable, '-c', {child!r}])"))
    before, seen = set(psutil.Process().children(recursive=True)), set()

    def once_it_runs():
        ready = "deaf" in launcher.log_tail()
        seen.update(set(psutil.Process().children(recursive=True)) - before)
        return ready

    with pytest.raises(Stopped):
        launcher.start({}, once_it_runs)
    assert len(seen) >= 3
    assert not living(seen)


def test_variables_and_the_home_folder_are_filled_in_when_the_server_starts(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("MODEL", "org/model")
    code = "import json, os, sys; json.dump([os.environ['CACHE'], *sys.argv[1:4]], open(sys.argv[2], 'w'))"
    with pytest.raises(ServerFailed):
        launcher_of(f"CACHE=~/c {python(code)} ${{MODEL}} ~/seen --dir=$HOME/d").start({}, lambda: False)
    expected = [f"{tmp_path}/c", "org/model", f"{tmp_path}/seen", f"--dir={tmp_path}/d"]
    assert json.loads((tmp_path / "seen").read_text()) == expected


@pytest.mark.parametrize("name", ["TAILTUNER_SECRET_KEY", "DATABASE_URL"])
def test_the_consoles_own_secrets_are_never_filled_in(monkeypatch, name):
    monkeypatch.setenv(name, "hush")
    with pytest.raises(BadInput, match=f"{name}, which is not set"):
        launcher_of(f"{python('pass')} ${{{name}}}").start({}, lambda: False)


def test_a_config_file_that_has_changed_since_the_job_was_planned_is_not_started_with(tmp_path):
    (file := tmp_path / "x.yaml").write_text("max-num-seqs: 8")
    command = VLLM.syntax.with_config(parse_command(f"{python('exit(3)')} --config {file}")[0], file.read_text())
    launcher = LocalLauncher(engine=VLLM, command=command, start_timeout_s=30)
    with pytest.raises(ServerFailed, match="status 3"):
        launcher.start({}, lambda: False)
    file.write_text("max-num-seqs: 9")
    with pytest.raises(BadInput, match="does not hold the settings that this job was planned with"):
        launcher.start({}, lambda: False)


@pytest.mark.parametrize(
    ("typed", "knobs", "as_released"),
    [
        (
            "--gpu-memory-util 0.5",
            {"gpu_memory_utilization": 0.8},
            "--gpu-memory-util 0.5 --gpu-memory-utilization 0.8",
        ),
        ("-q awq", {"quantization": "fp8"}, "-q awq --quantization fp8"),
        (
            "--spec-model d --spec-method eagle",
            {"spec_width": 2},
            """--speculative-config '{"model":"d","method":"eagle","num_speculative_tokens":2}'""",
        ),
    ],
)
def test_a_server_that_the_first_release_started_rightly_keeps_its_fingerprint(tmp_path, typed, knobs, as_released):
    command, placement = parse_command(f"vllm serve m {typed}")[0], Placement(Address("127.0.0.1", 1), tmp_path)
    launcher = LocalLauncher(engine=VLLM, command=command, start_timeout_s=1, placement=placement)
    launch = (("vllm", "serve", "m", *shlex.split(as_released)), [], "127.0.0.1:1")
    assert launcher._fingerprint(knobs) == hashlib.sha256(repr(launch).encode()).hexdigest()
