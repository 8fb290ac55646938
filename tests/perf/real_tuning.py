"""A real vLLM is tuned from its defaults for an ITL objective, and the winner is rolled out live under load."""

import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx

from benchmarks.engines.knobs import engine_part, format_knobs
from benchmarks.reports.wording import describe_objective, format_interval, format_rate
from tests.perf.agreement import OFF_THE_SERVERS_CORE
from tests.support.commands import Tailtuner
from tests.support.real_vllm import vllm_command, vllm_program

# One core serves too few requests in a quarter of an hour to prove a p99.
SLO = "itl:p98<=500ms,ttft:p90<=5s"
LOAD = "--prompt-tokens lognormal:24,400 --output-tokens 16 --api completions"
ASKED = {"model": "smol", "prompt": "A caller asks", "max_tokens": 16, "ignore_eos": True}
_ANY_VERDICT = {"statuses": (0, 98, 99), "prefix": OFF_THE_SERVERS_CORE, "timeout_s": 1000}


def _described(trial):
    report = trial["report"]
    if not report or trial["is_glimpse"]:
        return f"{format_knobs(trial['knobs'])}: {'a glimpse' if report else trial['state']}"
    objectives = "; ".join(map(describe_objective, report["objectives"]))
    figures = f"{report['verdict']}, {format_rate(report['goodput_rps'])} over {report['requests']['sent']} requests"
    return f"{format_knobs(trial['knobs'])}: {figures}; {objectives}"


def _rolled_out(tailtuner, rate_rps):
    """The rollout, and the statuses of a caller who never pauses during it. Its short probe can only judge a median."""
    url, done = tailtuner.json("rollout --target real --return-to 1", **_ANY_VERDICT)["url"], threading.Event()

    def keep_asking():
        with httpx.Client(base_url=url, timeout=120, trust_env=False) as client:
            return [client.post("/v1/completions", json=ASKED).status_code for _ in iter(done.is_set, True)]

    with ThreadPoolExecutor(1) as caller:
        statuses = caller.submit(keep_asking)
        try:
            line = f"rollout --target real --study 1 {LOAD} --slo ttft:p50<=5s --rate {rate_rps:.2f} --duration 15"
            rollout = tailtuner.json(line, **_ANY_VERDICT)
        finally:
            done.set()
        return rollout, statuses.result()


def measure():
    if not vllm_program():
        yield "Tuning a real vLLM", "not run: set TAILTUNER_TEST_VLLM", "", None
        return
    with tempfile.TemporaryDirectory() as folder:
        tailtuner = Tailtuner(Path(folder) / "home")
        try:
            defaults = vllm_command().replace(" --max-num-batched-tokens 512", "")
            tailtuner.json("target add real --live-rollouts --launch", defaults)
            study = tailtuner.json(f"tune --target real {LOAD} --slo {SLO} --rate 1 --budget 15m", **_ANY_VERDICT)
            for trial in study["trials"]:
                yield (
                    f"Trial {trial['number']} ({'restart, ' * trial['restarted']}{trial['role']})",
                    _described(trial),
                    "",
                    None,
                )
            settings = len({format_knobs(trial["settings"]) for trial in study["trials"] if trial["report"]})
            tried = f"{settings} in {study['restarts']} starts, with {study['live_changes']} live changes"
            yield "Engine settings", tried, "6 or more, in at most 2 starts", settings >= 6 and study["restarts"] <= 2
            for name in ("baseline", "best", "proved"):
                yield name.capitalize(), _described(study[name]) if study[name] else "none", "", None
            if capacity := study["capacity"]:
                own, interval = format_rate(capacity["baseline_value"]), format_interval(capacity["interval"])
                yield (
                    "Estimated capacity",
                    f"{format_rate(capacity['value'])} ({interval}); the defaults' {own}",
                    "",
                    None,
                )
            best = study["best"]
            if not best or engine_part(best["knobs"]) == engine_part(study["trials"][0]["knobs"]):
                yield "A rollout of the winner", "nothing beat the defaults", "live, with no failed request", False
                return
            rollout, statuses = _rolled_out(tailtuner, best["knobs"]["rate"] / 2)
        finally:
            tailtuner.end_all()
    probes = [each["requests"] for each in (rollout["before"], *rollout["looks"])]
    sent = len(statuses) + sum(each["sent"] for each in probes)
    failed = sum(status != 200 for status in statuses) + sum(each["failed"] for each in probes)
    shown = f"{rollout['outcome']}, {'live' if rollout['live'] else 'by a restart'}; {failed} of {sent} requests failed"
    yield "A rollout of the winner", shown, "live, with no failed request", rollout["live"] and not failed
