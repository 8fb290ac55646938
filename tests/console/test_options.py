"""Every option of every request, through every way in. What is compared is what the job or the target stored."""

import shlex
from pathlib import Path

import msgspec
import pytest
import trustme
import yaml
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from django.core.files.uploadedfile import SimpleUploadedFile
from django.test import Client

from benchmarks.engines.command import parse_command
from benchmarks.errors import BadInput
from benchmarks.files import workload_files
from benchmarks.files.options import ReadOptions
from benchmarks.options import options_of
from benchmarks.workloads.presets import PRESETS
from benchmarks.workloads.spec import Workload
from console.accounts.roles import Role, acting_as, command_line_actor
from console.cli.parsers import function_named, parser
from console.cli.remote.offers import OFFERS
from console.core.secrets import Secrets
from console.factsheets.repeat_command import run_command, study_command
from console.jobs.services import execute
from console.rollouts.models import Proposal
from console.rollouts.requests import RolloutRequest
from console.runs import services as runs
from console.runs.models import Run
from console.runs.requests import BenchmarkRequest
from console.schedules import turns
from console.schedules.models import Schedule
from console.settings_file.services import export_yaml, load_yaml
from console.slos.models import StoredSlo
from console.studies.models import Study
from console.studies.requests import SearchRequest, StudyRequest, SweepRequest
from console.targets import services as targets
from console.targets.models import Target
from console.targets.requests import LAUNCHER_OPTIONS, ServerRequest, TargetRequest, launcher_from, launcher_values
from console.whatif.models import WhatIf
from console.whatif.requests import SimulationRequest
from console.whatif.scenario_files import shipped_text
from console.workloads.models import StoredWorkload
from tests.support.api import Api
from tuner.policies.settings import format_setting

_KEY, _ENCODING = Ed25519PrivateKey.generate(), serialization.Encoding
SSH_KEY = _KEY.private_bytes(_ENCODING.PEM, serialization.PrivateFormat.OpenSSH, serialization.NoEncryption()).decode()
HOST_KEY = _KEY.public_key().public_bytes(_ENCODING.OpenSSH, serialization.PublicFormat.OpenSSH).decode()
KUBECONFIG = """current-context: c
contexts: [{name: c, context: {cluster: c, user: u}}]
clusters: [{name: c, cluster: {server: "https://127.0.0.1:9"}}]
users: [{name: u, user: {token: t}}]"""
FILES = {
    "trace.csv": "timestamp,prompt_tokens,output_tokens\n" + "".join(f"{n * 500},20,5\n" for n in range(100)),
    "prompts.txt": "Hello\nWorld\n",
    "records.csv": "start_s,ttft_s,e2e_s,prompt_tokens,output_tokens\n"
    + "".join(f"{n},0.1,0.5,20,5\n" for n in range(40)),
    "scenario.toml": shipped_text("bins"),
}

SLO = {"slo": ("e2e:p99<=3s",)}
ARRIVALS = {"arrivals": "gamma", "burstiness": 0.5, "max_in_flight": 9, "duration_s": 20, "warmup_s": 2}
ANY_LOAD = {"timeout_s": 70, "clip_to_context": True, "processes": 2, "seed": 11}
SHAPE = {"prompt_tokens": "40..50", "output_tokens": "7", "shared_prefix_tokens": 8, "api": "completions"}
READING = {"time_unit": "ms", "date_order": "dmy", "decimal": "."}
OPEN = {"rate_rps": 3, **ARRIVALS, **ANY_LOAD, **SHAPE}
CLOSED = {"concurrency": 3, "requests": 40, "preset": "code"}
REPLAY = {"trace": "trace.csv", "speed": 2, "trace_from_s": 1, "trace_to_s": 30, **READING}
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
CLIMB = {"strategy": "hill-climb", "budget_s": 300, "steps": {"max_num_seqs": 2}, "rounds": 3}
SEARCH = {"target": "managed", "space": {"max_num_seqs": "4,8"}, "baseline": {"max_num_seqs": 4}, **SLO}
FLEET = {"replicas": 2, "fallback_replicas": 1, "fallback_speed": 2, "policies": {"limit": 8, "spill": True}}


def without(values, *names):
    return {name: value for name, value in values.items() if name not in names}


CASES = {
    "bench": [
        *({"target": "attached", **SLO, **load} for load in LOADS),
        {"target": "attached", "concurrency": 4, "workers": 2},
        *({**server, "concurrency": 2} for server in SERVERS),
    ],
    "tune": [
        *({**SEARCH, **load} for load in LOADS),
        {**SEARCH, **CLIMB, "concurrency": 2, "may_restart": True},
        {**SEARCH, "goal": "latency", "concurrency": 2},
    ],
    "sweep": [
        {"target": "attached", "rates": "1..4", "points": 3, **SLO, **without(OPEN, "rate_rps")},
        {"target": "attached", "concurrencies": "1,2", **without(CLOSED, "concurrency")},
    ],
    "rollout": [
        *({"target": "managed", "knobs": {"max_num_seqs": 4}, **SLO, **load} for load in LOADS),
        {"target": "managed", "real_traffic": True, "duration_s": 40, "warmup_s": 3, **SLO},
        {"target": "managed", "study": "newest"},
    ],
    "simulate": [
        *({"profile": "demo", **SLO, **load} for load in LOADS if "prompts" not in load),
        {"token_ms": 2, "model": "m", "rate_rps": 1, "knobs": {"max_num_seqs": 4}, **FLEET},
        {"profile": "demo", "rate_rps": 1, "batching": "static", "bins": "2", "lengths": "predicted"},
        {"records": "records.csv", "rate_rps": 1, "capacity": True, "price_per_hour": 3, **SLO},
        {"runs": "newest", "rate_rps": 1},
        {"target": "attached", "rate_rps": 1},
        {"scenario": "bins", "seed": 5},
        {"scenario_text": "scenario.toml"},
    ],
    "target": [SERVERS[0] | NOTES, SERVERS[1] | PLACE, SERVERS[2]],
}
REQUESTS = {
    "bench": BenchmarkRequest,
    "tune": StudyRequest,
    "sweep": SweepRequest,
    "rollout": RolloutRequest,
    "simulate": SimulationRequest,
    "target": TargetRequest,
}
SERVER, SECRETS = set(options_of(ServerRequest)), {"api_key", "headers", "ssh_key", "kubeconfig"}
# What a way in lacks on purpose. Any other option that it drops or changes fails the test.
LACKS = {
    ("bench", "api"): SERVER - {"url", "model"},
    ("bench", "form"): SERVER,
    ("bench", "repeat"): {*SECRETS, *READING, "ca_pem", "ssh_host_key", "may_restart", "start_timeout_s"},
    ("tune", "repeat"): {*READING, "may_restart"},
    ("simulate", "api"): {"bins", "lengths"},
    ("simulate", "form"): {"model", "processes"},
    ("simulate", "repeat"): {*READING, "model", "target", "capacity", "price_per_hour", "scenario", "scenario_text"},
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
    case = ways.with_rows(case)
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
    for name in options_of(StudyRequest).keys() - {"launcher"}:
        with pytest.raises(BadInput, match="Give only --resume"):
            ways.run(["tune", "--resume", "1", *ways.words(StudyRequest, {name: given[name]})])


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


class Ways:
    def __init__(self):
        self.reading, self.count, self.admin, self.browser = {}, 0, Api(Role.ADMIN), Client()
        self.browser.force_login(self.admin.user)
        self.admin("POST /targets", {"name": "attached", "url": "http://127.0.0.1:9"})
        self.admin("POST /targets", {"name": "managed", "launch": "vllm serve m"})
        StoredWorkload.objects.create(name="stored", prompt_tokens="77")

    def with_rows(self, case):
        """Some options name a study with a winner, or a measured run."""
        if "study" in case:
            study = self.flags("tune", SEARCH | {"concurrency": 2})
            study.best = self.flags("bench", {"target": "managed", "knobs": {"max_num_seqs": 8}, "concurrency": 2})
            study.state = "completed"
            study.save()
            return case | {"study": study.pk}
        if "runs" in case or ("target" in case and "rate_rps" in case and len(case) == 2):
            self.run(["import", "records.csv"])
            run, target = Run.objects.get(), Target.objects.get(name="attached")
            Run.objects.update(**target.job_fields())
            return case | ({"runs": (run.pk,)} if "runs" in case else {})
        return case

    def new_name(self):
        self.count += 1
        return f"new-{self.count}"

    def run(self, words):
        options = parser().parse_args(words)
        return function_named(OFFERS[options.handler].start or options.handler)(options)

    def words(self, request, case):
        for name, value in case.items():
            option = options_of(request)[name]
            if option.reads_file:
                Path(name).write_text(value)
                value = name
            values = [f"{key}={each}" for key, each in value.items()] if isinstance(value, dict) else value
            for each in values if option.container else [value]:
                yield from [option.flag or "--scenario", *([] if each is True else [str(each)])]

    def flags(self, kind, case):
        if kind != "target":
            return self.run([kind, *self.words(REQUESTS[kind], case)])
        self.run(["target", "add", "new", *self.words(TargetRequest, case)])
        return Target.objects.get(name="new")

    def repeat(self, kind, case):
        job = self.flags(kind, case)
        if kind == "simulate":
            execute(job)
            job = WhatIf.objects.get().run
        words = shlex.split(study_command(job) if kind == "tune" else run_command(job))
        return self.run([*words[1:], *self.words(ReadOptions, {name: case[name] for name in READING if name in case})])

    def api(self, kind, case):
        body = without(case, "trace", "prompts", *READING, *LAUNCHER_OPTIONS)
        for file_kind in case.keys() & {"trace", "prompts"}:
            body["workload"] = self.admin("POST /workloads", {"name": self.new_name()})["name"]
            how = {"kind": file_kind, **{name: case[name] for name in READING if name in case}}
            self.admin(f"POST /workloads/{body['workload']}/file", form=how | {"file": upload(case[file_kind])})
        body |= {name: FILES[case[name]] for name in ("records", "scenario_text") if name in case}
        if kind == "target":
            body |= {"headers": dict(each.split(": ") for each in case.get("headers", ())), "name": "new"}
            self.admin("POST /targets", body | {"launcher": launcher_from(case).stored()})
            return Target.objects.get(name="new")
        routes = {"bench": "runs", "tune": "studies", "sweep": "studies/sweep", "rollout": "proposals"}
        self.admin(f"POST /{routes.get(kind, 'simulations')}", body)
        return newest(kind)

    def yaml(self, kind, case):
        server, secrets = {name: case[name] for name in case.keys() & options_of(TargetRequest).keys()}, {}
        for name in server.keys() & SECRETS:
            value = server.pop(name)
            secrets[name.upper()] = value[0].partition(": ")[2] if name == "headers" else value
            server[f"{name}_env"] = {"X-Team": "HEADERS"} if name == "headers" else name.upper()
        file = {"targets": {"new": server}} if kind == "target" else {"schedules": {self.new_name(): {}}}
        for entry in file.get("schedules", {}).values():
            search = {option.key: case[name] for name, option in options_of(SearchRequest).items() if name in case}
            workload = case.get("workload") or workload_values(case)
            load = without(
                case,
                *server,
                *SECRETS,
                *workload_values(case),
                *options_of(SearchRequest),
                "target",
                "slo",
                "workload",
                "preset",
            )
            entry |= {"cron": "0 3 * * *", "target": case.get("target"), "overrides": server or None, "load": load}
            entry |= {"slo": case.get("slo"), "workload": workload, "study": search or None}
        load_yaml(yaml.safe_dump(msgspec.to_builtins(file)), secrets=secrets, find_file=Path)
        assert load_yaml(export_yaml(), secrets={}) == []
        if kind == "target":
            return Target.objects.get(name="new")
        return turns.run_now(Schedule.objects.order_by("pk").last(), inline=True).job

    def form(self, kind, case):
        if kind == "target":
            self.post("/targets/new/", target_form(case))
            return Target.objects.get(name="new")
        if "study" in case:
            self.post("/rollouts/winner/", {"study": case["study"], "target": pk_of(case["target"]), "watch": "probe"})
            return newest(kind)
        if case.keys() & {"scenario", "scenario_text"}:
            self.post("/what-if/new-experiment/", case | {"text": FILES["scenario.toml"], "source": "own"})
            return newest(kind)
        data = case | {"workload": self.workload_by_form(case), "budget": case.get("budget_s", "")}
        data["mode"] = "closed" if "concurrency" in case else "open" if "rate_rps" in case else "trace"
        data["target"] = pk_of(case["target"]) if "target" in case else ""
        data["slo"] = (
            StoredSlo.objects.create(name=self.new_name(), objectives=case["slo"][0]).pk if "slo" in case else ""
        )
        pages = {"bench": "runs/new", "tune": "studies/new", "sweep": "studies/new-sweep", "rollout": "rollouts/new"}
        self.post(f"/{pages.get(kind, 'what-if/new')}/", data | OWN_FIELDS.get(kind, lambda case: {})(case))
        return newest(kind)

    def workload_by_form(self, case):
        name, values = case.get("workload") or self.new_name(), workload_values(case)
        if "workload" not in case:
            source = next((each for each in ("trace", "prompts") if each in values), "synthetic")
            file = {"upload": upload(values[source])} if source in values else {}
            usual = {name: option.default for name, option in options_of(Workload).items()}
            self.post("/workloads/new/", usual | values | file | {"name": name, "source": source})
        return StoredWorkload.objects.get(name=name).pk

    def post(self, page, data):
        response = self.browser.post(page, {name: value for name, value in data.items() if not isinstance(value, dict)})
        assert response.status_code == 302, response.context["form"].errors

    def options_in(self, stored):
        if isinstance(stored, Target):
            return server_options(stored.spec, stored.sealed_secrets) | {name: getattr(stored, name) for name in PLACE}
        workload = msgspec.convert(stored.workload_snapshot, Workload)
        values = msgspec.structs.asdict(workload) | self.reading | {"slo": tuple(stored.slo_specs)}
        values |= {workload.file.kind: workload.file.name} if workload.file else {}
        if isinstance(stored, WhatIf):
            return values | what_if_options(stored)
        if hasattr(stored, "watch"):
            changes = stored.changes if isinstance(stored, Proposal) else stored.after_knobs
            values |= {"knobs": changes, "real_traffic": stored.watch == "traffic", "study": stored.study_id}
            return values | msgspec.structs.asdict(stored.load) | {"target": stored.target.name}
        server = server_options(stored.spec, stored.sealed_secrets)
        values |= server | {"target": "managed" if server["launch"] else "attached"}
        if isinstance(stored, Run):
            return (
                values
                | msgspec.structs.asdict(stored.load)
                | {"knobs": {"max_num_seqs": stored.knobs.get("max_num_seqs")}}
            )
        plan = stored.plan
        search = SearchRequest.like(msgspec.structs.replace(plan, strategy="grid") if stored.is_sweep else plan)
        values |= msgspec.structs.asdict(plan.load_for(plan.start)) | msgspec.structs.asdict(search)
        return values | {"baseline": without(plan.start, "concurrency", "rate")}


def upload(name):
    return SimpleUploadedFile(name, FILES[name].encode())


def pk_of(name):
    return Target.objects.get(name=name).pk


def newest(kind):
    return {"bench": Run, "rollout": Proposal, "simulate": WhatIf}.get(kind, Study).objects.order_by("pk").last()


def workload_values(case):
    preset = {"prompt_tokens": PRESETS[case["preset"]].prompt_tokens} if "preset" in case else {}
    return preset | {name: case[name] for name in (*SHAPE, *READING, "trace", "prompts") if name in case}


def target_form(case):
    access = next((each for each in ("kubernetes", "docker") if each in case), "attached")
    lines = {"declarations": "\n".join(case.get("declared_knobs", ())), "headers": "\n".join(case.get("headers", ()))}
    own = {"name": "new", "access": access, "address": case.get("url", ""), "settings": assignments(case)}
    return {"start_timeout_s": 900} | case | lines | own


def assignments(case):
    return " ".join(f"{name}={value}" for name, value in case.get("knobs", {}).items())


def knob_table(case):
    loads = {knob: case[name] for knob, name in (("concurrency", "concurrency"), ("rate", "rate_rps")) if name in case}
    columns = {"values": case["space"], "start": case["baseline"] | loads, "step": case.get("steps", {})}
    return {f"knob_{knob}_{column}": value for column, cells in columns.items() for knob, value in cells.items()}


def what_if_form(case):
    sources = {"profile": "profile", "token_ms": "textbook", "records": "file", "runs": "runs", "target": "target"}
    own = {"source": next(sources[name] for name in sources if name in case), "duration_s": case.get("duration_s", 30)}
    own |= {"question": "capacity" if "capacity" in case else "simulation"}
    own |= {"upload": upload(case["records"])} if "records" in case else {}
    return own | case.get("knobs", {}) | {name: format_setting(each) for name, each in case.get("policies", {}).items()}


OWN_FIELDS = {
    "tune": knob_table,
    "sweep": lambda case: {"knob": "rate" if "rates" in case else "concurrency", "loads": case.get("rates", "1,2")},
    "rollout": lambda case: {"changes": assignments(case)} | ({"mode": "traffic"} if "real_traffic" in case else {}),
    "simulate": what_if_form,
}


def server_options(spec, sealed_secrets):
    secrets = Secrets.unseal(sealed_secrets)
    values = msgspec.structs.asdict(spec) | msgspec.structs.asdict(secrets) | launcher_values(spec.launcher)
    launch = str(spec.command or "").partition(" --")[0]  # The repeat command writes the knobs into it.
    headers = tuple(f"{name}: {value}" for name, value in secrets.headers.items())
    return values | {"launch": launch, "engine": spec.engine_name, "headers": headers, "ca_pem": spec.ca_pem.strip()}


def what_if_options(what_if):
    question, basis = what_if.question, what_if.basis
    if not basis:
        return {"scenario": question.text.strip(), "seed": question.seed}
    policies = msgspec.structs.asdict(question.policies)
    changed = {
        name: policies[name]
        for name, option in options_of(type(question.policies)).items()
        if policies[name] != option.default
    }
    values = (
        msgspec.structs.asdict(basis) | msgspec.structs.asdict(question.load) | msgspec.structs.asdict(question.fleet)
    )
    return values | {
        "target": basis.target and Target.objects.get(pk=basis.target).name,
        "records": basis.file_name,
        "knobs": what_if.knobs,
        "policies": changed,
        "capacity": hasattr(question, "price_per_hour"),
        "price_per_hour": getattr(question, "price_per_hour", None),
    }
