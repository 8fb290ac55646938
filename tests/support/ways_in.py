"""Sends options as flags, an API body, a form, a settings file or a repeat command, and reads what was stored."""

import shlex
from pathlib import Path

import msgspec
import yaml
from django.core.files.uploadedfile import SimpleUploadedFile
from django.test import Client

from benchmarks.files.options import ReadOptions
from benchmarks.options import options_of
from benchmarks.workloads.presets import PRESETS
from benchmarks.workloads.spec import Workload
from console.accounts.roles import Role
from console.cli.parsers import function_named, parser
from console.cli.remote.offers import OFFERS
from console.core.secrets import Secrets
from console.factsheets.repeat_command import run_command, study_command
from console.jobs.services import execute
from console.rollouts.models import Proposal
from console.rollouts.requests import RolloutRequest
from console.runs.models import Run
from console.runs.requests import BenchmarkRequest
from console.schedules import turns
from console.schedules.models import Schedule
from console.settings_file.services import export_yaml, load_yaml
from console.slos.models import StoredSlo
from console.studies.models import Study
from console.studies.requests import SearchRequest, StudyRequest, SweepRequest
from console.targets.models import Target
from console.targets.requests import LAUNCHER_OPTIONS, PLAIN_OPTIONS, TargetRequest, launcher_from, launcher_values
from console.whatif.models import WhatIf
from console.whatif.requests import SimulationRequest
from console.whatif.scenario_files import shipped_text
from console.workloads.models import StoredWorkload
from tests.support.api import Api
from tuner.policies.settings import format_setting

FILES = {
    "trace.csv": "timestamp,prompt_tokens,output_tokens\n" + "".join(f"{n * 500},20,5\n" for n in range(100)),
    "prompts.txt": "Hello\nWorld\n",
    "records.csv": "start_s,ttft_s,e2e_s,prompt_tokens,output_tokens\n"
    + "".join(f"{n},0.1,0.5,20,5\n" for n in range(40)),
    "scenario.toml": shipped_text("bins"),
}

READING = {"time_unit": "ms", "date_order": "dmy", "decimal": ".", "block_tokens": 16}
REQUESTS = {
    "bench": BenchmarkRequest,
    "tune": StudyRequest,
    "sweep": SweepRequest,
    "rollout": RolloutRequest,
    "simulate": SimulationRequest,
    "target": TargetRequest,
}
SECRETS = {"api_key", "headers", "ssh_key", "kubeconfig", "live_token"}


def without(values, *names):
    return {name: value for name, value in values.items() if name not in names}


class Ways:
    def __init__(self):
        self.reading, self.count, self.admin, self.browser = {}, 0, Api(Role.ADMIN), Client()
        self.browser.force_login(self.admin.user)
        self.admin("POST /targets", {"name": "attached", "url": "http://127.0.0.1:9"})
        self.admin("POST /targets", {"name": "managed", "launch": "vllm serve m"})
        StoredWorkload.objects.create(name="stored", prompt_tokens="77")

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
        if "choice" in case:
            self.post("/rollouts/choice/", case | {"target": pk_of(case["target"]), "watch": "probe"})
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
            usual = {
                name: option.default for name, option in options_of(Workload).items() if option.default is not None
            }
            self.post("/workloads/new/", usual | values | file | {"name": name, "source": source})
        return StoredWorkload.objects.get(name=name).pk

    def post(self, page, data):
        response = self.browser.post(page, {name: value for name, value in data.items() if not isinstance(value, dict)})
        assert response.status_code == 302, response.context["form"].errors

    def options_in(self, stored):
        if isinstance(stored, Target):
            columns = {name: getattr(stored, name) for name in PLAIN_OPTIONS}
            return columns | server_options(stored.spec, stored.sealed_secrets)
        workload = msgspec.convert(stored.workload_snapshot, Workload)
        values = msgspec.structs.asdict(workload) | self.reading | {"slo": tuple(stored.slo_specs)}
        values |= {workload.file.kind: workload.file.name} if workload.file else {}
        if isinstance(stored, WhatIf):
            return values | what_if_options(stored)
        if hasattr(stored, "watch"):
            change = stored.change if isinstance(stored, Proposal) else stored.after
            values |= {"launch": str(change.command), "image": change.image, "choice": stored.choice_id}
            values |= {"knobs": change.knobs, "real_traffic": stored.watch == "traffic", "study": stored.study_id}
            return (
                values | msgspec.structs.asdict(stored.load) | {"target": stored.target.name, "wait_s": stored.wait_s}
            )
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
    return preset | {name: case[name] for name in (*options_of(Workload), *READING, "trace", "prompts") if name in case}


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
        "records": ", ".join(basis.file_names),
        "knobs": what_if.knobs,
        "policies": changed,
        "capacity": hasattr(question, "price_per_hour"),
        "price_per_hour": getattr(question, "price_per_hour", None),
        "spare": getattr(question, "spare", 0),
    }
