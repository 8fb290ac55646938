"""Every option of every request, through every way in. What is compared is what the job or the target stored."""

from pathlib import Path

import msgspec
import pytest
import trustme
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from benchmarks.engines.command import parse_command
from benchmarks.errors import BadInput
from benchmarks.files import workload_files
from benchmarks.options import options_of
from benchmarks.workloads.presets import PRESETS
from console.accounts.roles import acting_as, command_line_actor
from console.runs import services as runs
from console.runs.models import Run
from console.studies.requests import StudyRequest
from console.targets import services as targets
from console.targets.models import Target
from console.targets.requests import ServerRequest
from tests.console.test_choice_winners import stored_choice
from tests.support.ways_in import FILES, READING, REQUESTS, SECRETS, Ways, without

_KEY, _ENCODING = Ed25519PrivateKey.generate(), serialization.Encoding
SSH_KEY = _KEY.private_bytes(_ENCODING.PEM, serialization.PrivateFormat.OpenSSH, serialization.NoEncryption()).decode()
HOST_KEY = _KEY.public_key().public_bytes(_ENCODING.OpenSSH, serialization.PublicFormat.OpenSSH).decode()
KUBECONFIG = """current-context: c
contexts: [{name: c, context: {cluster: c, user: u}}]
clusters: [{name: c, cluster: {server: "https://127.0.0.1:9"}}]
users: [{name: u, user: {token: t}}]"""
SLO = {"slo": ("e2e:p99<=3s",)}
ARRIVALS = {"arrivals": "gamma", "burstiness": 0.5, "max_in_flight": 9, "duration_s": 20, "warmup_s": 2}
ANY_LOAD = {"timeout_s": 70, "clip_to_context": True, "processes": 2, "seed": 11}
SHAPE = {"prompt_tokens": "40..50", "output_tokens": "7", "shared_prefix_tokens": 8, "api": "completions"}
SESSIONS = {"turns": "2..3", "think_time": "1s..2s", "extra_body": '{"temperature": 0.5}'}
OPEN = {"rate_rps": 3, **ARRIVALS, **ANY_LOAD, **SHAPE, **SESSIONS}
CLOSED = {"concurrency": 3, "requests": 40, "preset": "code"}
REPLAY = {"trace": "trace.csv", "speed": 2, "trace_from_s": 1, "trace_to_s": 30, "scale_to_tokens": 500, **READING}
LOADS = [OPEN, CLOSED, REPLAY, {"concurrency": 2, "prompts": "prompts.txt"}, {"concurrency": 2, "workload": "stored"}]
METERED = {"power_url": "http://127.0.0.1:9400/metrics", "power_gpus": "0,1", "idle_s": 10}
SERVERS = [
    {
        "url": "https://127.0.0.1:9",
        "model": "m",
        "api_key": "sk-1",
        "headers": ("X-Team: blue",),
        "ca_pem": trustme.CA().cert_pem.bytes().decode().strip(),
        "price_per_hour": 2.5,
        "currency": "EUR",
        "grid_g_per_kwh": 380,
        "pue": 1.2,
        **METERED,
    },
    {
        "launch": "python -m sglang.launch_server",
        "engine": "sglang",
        "knobs": {"max_num_seqs": 16},
        "declared_knobs": ("block_size=--block-size",),
        "may_restart": True,
        "start_timeout_s": 120,
        "ssh": "me@127.0.0.1",
        "ssh_key": SSH_KEY,
        "ssh_host_key": HOST_KEY,
        "ssh_direct": True,
        "docker": "engine:1",
        "docker_gpus": "0",
        "docker_shm_size": "16g",
        "docker_cache": "/models",
        "docker_compile_cache": "/compiled",
        "docker_mounts": "/data/llama:/model,/etc/vllm",
    },
    {
        "kubernetes": "serving/llama",
        "kubernetes_url": "http://127.0.0.1:9",
        "kubernetes_container": "engine",
        "kubernetes_context": "c",
        "kubeconfig": KUBECONFIG,
        "gitops": "no",
    },
]
PLACE = {"gpu_model": "H100", "gpu_count": 2, "queue": "rack", "gpu_set": "shared", "serve_at": "0.0.0.0:20000"}
NOTES = {"model_revision": "abc", "intended_use": "Chat", "limits": "No law"}
LIVE = {"live_rollouts": True, "live_studies": True, "live_token": "token-1"}
CLIMB = {"strategy": "hill-climb", "budget_s": 300, "steps": {"max_num_seqs": 2}, "rounds": 3}
SEARCH = {"target": "managed", "space": {"max_num_seqs": "4,8"}, "baseline": {"max_num_seqs": 4}, **SLO}
TWIN_OF_TARGET = {"target": "attached", "rate_rps": 1}
FLEET = {"replicas": 2, "fallback_replicas": 1, "fallback_speed": 2, "policies": {"limit": 8, "spill": True}}


CASES = {
    "bench": [
        *({"target": "attached", **SLO, **load} for load in LOADS),
        {"target": "attached", "concurrency": 4, "workers": 2},
        *({**server, "concurrency": 2} for server in SERVERS),
    ],
    "tune": [
        *({**SEARCH, **load} for load in LOADS),
        {**SEARCH, **CLIMB, "concurrency": 2, "may_restart": True},
        {**SEARCH, "goal": "latency", "concurrency": 2, "live": "off"},
    ],
    "sweep": [
        {"target": "attached", "rates": "1..4", "points": 3, **SLO, **without(OPEN, "rate_rps")},
        {"target": "attached", "concurrencies": "1,2", **without(CLOSED, "concurrency")},
    ],
    "rollout": [
        *({"target": "managed", "knobs": {"max_num_seqs": 4}, **SLO, **load} for load in LOADS),
        {"target": "managed", "real_traffic": True, "duration_s": 40, "warmup_s": 3, **SLO},
        {"target": "managed", "study": "newest"},
        {"target": "pods", "wait_s": 90, "concurrency": 2, **SLO},
        {"target": "managed", "choice": "newest"},
        {"target": "docker", "launch": "vllm serve other", "image": "vllm:2", "concurrency": 2, **SLO},
    ],
    "simulate": [
        *({"profile": "demo", **SLO, **load} for load in LOADS if "prompts" not in load),
        {"token_ms": 2, "model": "m", "rate_rps": 1, "knobs": {"max_num_seqs": 4}, **FLEET},
        {"profile": "demo", "rate_rps": 1, "batching": "static", "bins": "2", "lengths": "predicted"},
        {"records": "records.csv", "rate_rps": 1, "capacity": True, "price_per_hour": 3, "spare": 1, **SLO},
        {"runs": "newest", "rate_rps": 1},
        TWIN_OF_TARGET,
        {"scenario": "bins", "seed": 5},
        {"scenario_text": "scenario.toml"},
    ],
    "target": [SERVERS[0] | NOTES | LIVE, SERVERS[1] | PLACE, SERVERS[2]],
}
SERVER = set(options_of(ServerRequest))
# What a way in lacks on purpose. Any other option that it drops or changes fails the test.
LACKS = {
    ("bench", "api"): SERVER - {"url", "model"},
    ("bench", "form"): SERVER,
    ("bench", "repeat"): {*SECRETS, *READING, "ca_pem", "ssh_host_key", "may_restart", "start_timeout_s"},
    ("tune", "repeat"): {*READING, "may_restart"},
    ("simulate", "api"): {"bins", "lengths"},
    ("simulate", "form"): {"model", "processes"},
    ("simulate", "repeat"): {
        *READING,
        "model",
        "target",
        "capacity",
        "price_per_hour",
        "spare",
        "scenario",
        "scenario_text",
    },
}
WAYS = {
    "bench": ("flags", "api", "form", "yaml", "repeat"),
    "tune": ("flags", "api", "form", "yaml", "repeat"),
    "sweep": ("flags", "api", "form"),
    "rollout": ("flags", "api", "form"),
    "simulate": ("flags", "api", "form", "repeat"),
    "target": ("flags", "api", "form", "yaml"),
}
NEEDS_ITS_OWN_WAY = {"launch", "kubernetes", "url", "target", "capacity", "scenario", "scenario_text"}


def sent(kind, way):
    """The cases without what this way lacks. One that then makes no sense is left out."""
    lacking = LACKS.get((kind, way), set())
    for number, case in enumerate(CASES[kind]):
        if not lacking & case.keys() & NEEDS_ITS_OWN_WAY and not (way == "repeat" and "records" in case):
            yield pytest.param(kind, way, case, lacking, id=f"{kind}-{way}-{number}")


@pytest.mark.parametrize("kind", REQUESTS)
def test_the_cases_give_every_option_a_value_that_is_not_its_default(kind):
    options = options_of(REQUESTS[kind])
    given = {name for case in CASES[kind] for name, value in case.items() if value != options[name].default}
    shared = {name for case in CASES["bench"] for name in case} if kind in ("tune", "sweep") else set()
    nested = {"launcher"}  # The API's way to give the launcher's options, which its cases use.
    assert options.keys() - given - nested - ({"prompts"} if kind == "simulate" else set()) <= shared


@pytest.mark.parametrize(
    ("kind", "way", "case", "lacking"), [each for kind in WAYS for way in WAYS[kind] for each in sent(kind, way)]
)
def test_every_option_arrives_by_every_way_in(kind, way, case, lacking, ways):
    case = with_rows(case, ways)
    stored = getattr(ways, way)(kind, case if way == "repeat" else without(case, *lacking))
    arrived, wanted = ways.options_in(stored), expected(without(case, *lacking))
    assert {name: arrived.get(name) for name in wanted} == wanted


@pytest.mark.parametrize("way", ["flags", "api", "form", "yaml"])
def test_every_way_in_has_the_same_defaults(way, ways):
    first, second = (getattr(ways, way)("bench", {"target": "attached", "concurrency": 2}).load for _ in range(2))
    assert (first.duration_s, first.warmup_s, first.timeout_s) == (30, 5, 600)
    assert first.seed != second.seed
    replay = getattr(ways, way)("bench", {"target": "attached", "trace": "trace.csv", "time_unit": "ms"}).load
    assert (replay.duration_s, replay.warmup_s) == (None, 0)
    climb = getattr(ways, way)("tune", SEARCH | {"strategy": "hill-climb", "concurrency": 2})
    assert (climb.plan.load.warmup_s, climb.plan.length_is_free, climb.plan.budget_s) == (10, True, 900)


def test_a_resumed_study_refuses_every_other_option(ways):
    given = {name: value for case in (*CASES["bench"], *CASES["tune"]) for name, value in case.items()}
    for name in options_of(StudyRequest).keys() - {"launcher", "api_key", "budget_s"}:  # A corrected key, more time.
        with pytest.raises(BadInput, match="Give only --resume"):
            ways.run(["tune", "--resume", "1", *ways.words(StudyRequest, {name: given[name]})])


def with_rows(case, ways):
    """Some options name a study with a winner, or a measured run."""
    if "study" in case:
        study = ways.flags("tune", SEARCH | {"concurrency": 2})
        study.best = ways.flags("bench", {"target": "managed", "knobs": {"max_num_seqs": 8}, "concurrency": 2})
        study.state = "completed"
        study.save()
        return case | {"study": study.pk}
    if "choice" in case:
        return case | {"choice": stored_choice(Target.objects.get(name="managed"), {"command": "vllm serve n"}).pk}
    if "wait_s" in case:
        pods = {"namespace": "a", "deployment": "b", "url": "http://127.0.0.1:9"}
        ways.admin("POST /targets", {"name": "pods", "launcher": {"kubernetes": pods}})
    if "image" in case:
        ways.admin("POST /targets", {"name": "docker", "launch": "vllm serve m", "launcher": {"docker": {}}})
    if "runs" in case or case == TWIN_OF_TARGET:
        ways.run(["import", "records.csv"])
        run, target = Run.objects.get(), Target.objects.get(name="attached")
        Run.objects.update(**target.job_fields())
        return case | ({"runs": (run.pk,)} if "runs" in case else {})
    return case


def expected(case):
    """A name that stands for other options arrives as those."""
    lengths = {"preset": PRESETS["code"].prompt_tokens, "workload": "77"}
    values = without(case, *lengths, "bins", "lengths", "scenario", "scenario_text", "rates", "concurrencies", "points")
    for name in lengths.keys() & case.keys():
        values["prompt_tokens"] = lengths[name]
    if "bins" in case:
        values["policies"] = {"bins": int(case["bins"]), "lengths": case["lengths"]}
    if case.keys() & {"scenario", "scenario_text"}:
        values["scenario"] = FILES["scenario.toml"].strip()
    if case.keys() & {"rates", "concurrencies"}:
        values["space"] = {"rate": "1,2.5,4"} if "rates" in case else {"concurrency": "1,2"}
    return values


@pytest.fixture
def ways(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    for name, text in FILES.items():
        Path(name).write_text(text)
    monkeypatch.setattr(runs, "workers_for", lambda queue, count: None)
    monkeypatch.setattr(targets, "_deployments_command", lambda *_: parse_command("vllm serve m"))
    found, read = Ways(), workload_files.read_workload_file

    def read_and_note(*arguments, options, **more):
        found.reading = msgspec.structs.asdict(options)
        return read(*arguments, options=options, **more)

    monkeypatch.setattr(workload_files, "read_workload_file", read_and_note)
    with acting_as(command_line_actor()):
        yield found
