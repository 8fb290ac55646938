"""Rollouts in moments: a host that starts no process, and watches whose requests a test makes up."""

from dataclasses import dataclass

import msgspec
import numpy as np

from benchmarks import live_knobs
from benchmarks.endpoint import Endpoint
from benchmarks.engines.command import parse_command
from benchmarks.errors import CannotMeasure, ServerFailed
from benchmarks.records import Records
from benchmarks.reports.conditions import ClientState, Conditions
from benchmarks.slo import parse_slo
from benchmarks.vllm_plugin import EngineKnobs
from benchmarks.workloads.spec import Load
from console.jobs.services import execute
from console.rollouts import services, watchers
from console.runs.records import report_fields, store_records
from console.targets import launchers, servers
from console.targets.models import Server, Target
from tests.support.emulators import EMULATOR
from tests.support.measuring import SHORT

OLD, NEW = {"max_num_seqs": 4}, {"max_num_seqs": 32}


@dataclass
class Seen:
    """What one watch sees."""

    typical_s: float = 0.05
    count: int = 400
    pause_s: float = 0.0  # Of the load process. It holds up one request in twenty.
    is_lost: bool = False
    is_short_of_sockets: bool = False

    def store(self, run, claim):
        rng = np.random.default_rng(run.pk)
        due_s, lag_s = np.arange(self.count) / 20, np.where(np.arange(self.count) < self.count / 20, self.pause_s, 0)
        e2e_s = self.typical_s * rng.uniform(0.9, 1.1, self.count) + lag_s
        lengths = {"prompt_tokens": 8, "output_tokens": 4}
        store_records(run, Records.from_columns(due_s=due_s, ttft_s=e2e_s / 2, e2e_s=e2e_s, lag_s=lag_s, **lengths))
        client = ClientState(shortage="sockets" * self.is_short_of_sockets)
        stopped_at_s = float(due_s[-1]) if self.is_lost else None
        claim.save(run, **report_fields(run, Conditions(client=client, stopped_at_s=stopped_at_s)))


class Stage:
    """A target that is serving OLD, and its host. Its server is a scripted one."""

    def __init__(self, server, monkeypatch):
        self.server, self.knobs, self.starts, self.broken, self.watches = server, OLD, [], [], []
        self.target = Target.objects.create(name="prod", command=parse_command(EMULATOR)[0].stored(), knobs=OLD)
        Server.objects.create(target=self.target, url=server.url)
        for module in (servers, launchers):
            monkeypatch.setattr(module, "new_host", lambda *_, **__: self)
        monkeypatch.setattr(watchers, "measure_run", self._measure)

    def roll_out(self, *watches, slo="e2e:p99<=2s", changes=NEW, **options):
        """A watch is what it sees, an error to raise, or a function to call."""
        self.watches = list(watches)
        self.target.refresh_from_db()
        asked = {"workload": SHORT, "load": Load(rate_rps=20, requests=400), "created_by": "test"} | options
        return self.finish(services.start_rollout(target=self.target, changes=changes, slo=parse_slo([slo]), **asked))

    def return_to(self, knobs):
        setting = next(each for each in Target.objects.get(pk=self.target.pk).history.all() if each.knobs == knobs)
        return self.finish(services.return_to(setting, created_by="test"))

    def finish(self, job):
        job.refresh_from_db()
        assert execute(job)
        job.refresh_from_db()
        self.target.refresh_from_db()
        return job

    @property
    def standings(self):
        return [(each.knobs["max_num_seqs"], each.standing) for each in self.target.history.order_by("pk")]

    def crash(self):
        self.knobs = None
        self.server.routes["/v1/models"] = {"data": []}
        raise self.death()

    def serve(self, knobs, should_stop):
        if knobs != self.knobs:
            self.starts.append(knobs)
            self.knobs = None if knobs in self.broken else knobs
            self.server.routes["/v1/models"] = {"data": [{"id": "scripted"}]}
        if death := self.death():
            raise death
        return Endpoint(url=self.server.url)

    def serves(self, knobs):
        return knobs == self.knobs

    def retire(self):
        self.knobs = None

    def death(self):
        return ServerFailed("The server exited with status 9.") if self.knobs is None else None

    def log_tail(self):
        return ""

    def check_knobs(self, names, should_stop):
        pass

    def stop(self):
        pass

    def _measure(self, run, claim, **_):
        watch = self.watches.pop(0)
        if isinstance(watch, Exception):
            raise watch
        seen = watch if isinstance(watch, Seen) else watch()
        return seen and seen.store(run, claim)


class LiveStage(Stage):
    """Its target allows live rollouts, and a server that it starts has the plug-in's knobs."""

    def __init__(self, server, monkeypatch):
        super().__init__(server, monkeypatch)
        Target.objects.update(live_rollouts=True)
        self.puts, self.engine = [], self.new_engine(OLD)
        monkeypatch.setattr(live_knobs, "_exchange", self._exchange)

    def new_engine(self, flags):
        knobs = {"max_num_seqs": 256, "max_num_batched_tokens": 2048} | flags
        limits = {name: (1, knobs[name]) for name in ("max_num_seqs", "max_num_batched_tokens")}
        return EngineKnobs(knobs, limits, lambda _: None)

    def has(self, name="max_num_seqs"):
        """Its value now, and the one that would be left if we died."""
        state = self.engine.exchange({}, None)
        return state["knobs"][name], state["standing"][name]

    def serve(self, knobs, should_stop):
        if knobs != self.knobs:
            self.engine = self.new_engine(knobs)
        return super().serve(knobs, should_stop)

    def _exchange(self, endpoint, change=None):
        assert endpoint.live_token
        if not (self.engine and self.knobs is not None):
            raise CannotMeasure("The server has no /tailtuner/knobs.")
        self.puts += [change] if change else []
        state = self.engine.exchange((change or {}).get("knobs", {}), (change or {}).get("ttl_s"))
        return msgspec.convert(state, live_knobs.LiveState)
