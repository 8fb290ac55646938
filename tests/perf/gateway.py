"""The gateway beside a direct connection, nginx and the LiteLLM proxy, and beside the simulator's prediction.

The proxy has one core. The load and the servers share the other.
PERF_GATEWAY=delay,overload,engines,reach,stall picks among its parts.
"""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import threading
from functools import partial
from pathlib import Path

import httpx
import numpy as np
import psutil
from msgspec.structs import asdict

from benchmarks.launchers.address import free_port
from benchmarks.slo import parse_slo
from benchmarks.units import format_ms
from benchmarks.workloads.spec import Workload
from gateway.settings import Settings
from tests.perf import proxies
from tests.perf.rig import SERVER_CORE, timed_server
from tests.support.commands import Tailtuner, wait_for
from tests.support.drawn_traffic import drawn_traffic
from tests.support.engine_suite import drawn_case
from tests.support.nginx import listens
from tests.support.simulating import report_of
from tuner.engine.profiles import PROFILES
from tuner.simulator.fleet import Fault

ON_SERVER_CORE = ["taskset", "-c", str(SERVER_CORE)]
EMULATOR = [Path(sys.executable).with_name("tailtuner-emulator")]
ENGINE = {"profile": PROFILES["demo"], "max_num_batched_tokens": 2048}
STALL_S, STALL_EVERY_S = 1.0, 4.0


def _bench(folder, url, flags):
    """None if it got no measurement, as from a proxy that has stopped answering."""
    result = Tailtuner(folder / "home").run(
        f"bench --url {url} --api-key {proxies.KEY} --seed 1 --json {flags}", prefix=ON_SERVER_CORE
    )
    return json.loads(result.stdout) if result.stdout else None


def _figure(report, metric, percentile):
    return ((report or {}).get(f"{metric}_ms") or {}).get(percentile)


def _failures(report):
    if not report:
        return "; no request succeeded"
    return f"; {report['requests']['failed']:,} of {report['requests']['sent']:,} failed" * bool(
        report["requests"]["failed"]
    )


def _installed(ways):
    for name, way in ways.items():
        if proxies.MISSING.get(name.split(",")[0]):
            print(f"  {name}: not installed; see scripts/install-peers.sh")
        else:
            yield name, way


@contextlib.contextmanager
def emulator(max_num_seqs, program=EMULATOR):
    port = free_port()
    command = [*ON_SERVER_CORE, *program, "serve", "demo", "--port", str(port), "--max-num-seqs", str(max_num_seqs)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        try:
            wait_for(lambda: listens(port))
            process.url = f"http://127.0.0.1:{port}"
            yield process
        finally:
            process.kill()


def delay(folder):
    ways = {
        "Direct": proxies.direct,
        "Gateway": lambda urls: proxies.gateway(urls, "--slo", "e2e:p99<=5s"),
        "nginx": partial(proxies.nginx, folder=folder),
        "LiteLLM": partial(proxies.litellm, folder=folder, model="timed"),
    }
    for name, way in _installed(ways):
        with timed_server() as (server, _), way([server]) as (url, process):
            for rate_rps, seconds in ((10, 5), (200, 5)) if name == "LiteLLM" else ((200, 12),):
                flags = f"--model timed --rate {rate_rps} --duration {seconds} --warmup 3 --timeout 5"
                cpu_s = process and sum(psutil.Process(process.pid).cpu_times()[:2])
                report = _bench(folder, url, f"{flags} --prompt-tokens 64 --output-tokens 64")
                ttfts_ms = [_figure(report, "ttft", percentile) for percentile in ("p50", "p99")]
                label = f"{name}, {rate_rps} req/s of 64-token streams"
                if not process:
                    direct_ms = ttfts_ms
                    yield f"{label}, TTFT", "p50 {:.2f} ms, p99 {:.2f} ms".format(*ttfts_ms), None, None
                    continue
                proxy, added_ms = psutil.Process(process.pid), np.array(ttfts_ms, float) - direct_ms
                memory_mb, cpu_s = proxy.memory_info().rss / 1e6, sum(proxy.cpu_times()[:2]) - cpu_s
                added = "p50 {:,.2f} ms, p99 {:,.2f} ms".format(*added_ms) if ttfts_ms[0] else "no data"
                measured = f"{added}, in {memory_mb:.0f} MB and {cpu_s:.1f} s of CPU{_failures(report)}"
                reached = added_ms[0] <= 1 and added_ms[1] <= 5 and memory_mb < 150 and not _failures(report)
                verdict = ("1 ms, 5 ms, 150 MB", reached) if name == "Gateway" else (None, None)
                yield f"{label}, added TTFT", measured, *verdict


def overload(folder):
    yield from _overload(folder, "e2e:p99<=1.2s", max_num_seqs=256, with_peers=True)
    yield from _overload(folder, "ttft:p99<=400ms", max_num_seqs=16, with_peers=False)


def _overload(folder, slo, *, max_num_seqs, with_peers):
    workload, metric = Workload(prompt_tokens="128", output_tokens="64"), slo.partition(":")[0]
    predict = partial(report_of, workload, slo=slo, places=max_num_seqs, seed=1, warmup_s=5, duration_s=12, **ENGINE)
    closed = {users: predict(concurrency=users) for users in range(16, 120, 2)}
    best, users = max((each["goodput_rps"], -users) for users, each in closed.items() if each["within_slo"])
    users, flags = -users, f"--model demo --prompt-tokens 128 --output-tokens 64 --slo {slo} --timeout 4"
    with emulator(max_num_seqs) as server:
        report = _bench(folder, server.url, f"{flags} --concurrency {users} --warmup 3 --duration 8")
    # Throughput, so that a best setting which just misses the SLO on this machine does not lower the bar.
    best_rps = report["throughput_rps"]
    label = f"{slo}, max_num_seqs {max_num_seqs}"
    yield f"{label}, the best ({users} in flight)", f"{best_rps:.1f} req/s; simulated {best:.1f}", None, None
    ways = {"Gateway, given only the SLO": (lambda urls: proxies.gateway(urls, "--slo", slo), _policies(1, slo))}
    if with_peers:
        capped = {"router": {"num_retries": 0}, "max_parallel_requests": users}
        ways |= {
            "Direct": (proxies.direct, {}),
            "nginx, given the best limit": (
                partial(proxies.nginx, folder=folder, limit=users),
                {"limit": users, "max_queue_s": 0},
            ),
            "LiteLLM, given the best limit": (partial(proxies.litellm, folder=folder, model="demo", **capped), None),
        }

    def words(report, best_rps):
        if not report:
            return "no request succeeded"
        share = report["goodput_rps"] / best_rps
        return f"{share:.0%} of the best, p99 {metric} of successes {format_ms(_figure(report, metric, 'p99'))}"

    for name, (way, policies) in _installed(ways):
        load = {"rate_rps": round(2 * best_rps), "duration_s": {"Gateway": 15, "nginx": 8}.get(name.split(",")[0], 4)}
        with emulator(max_num_seqs) as server, way([server.url]) as (url, _):
            report = _bench(
                folder, url, f"{flags} --rate {load['rate_rps']} --warmup 5 --duration {load['duration_s']}"
            )
        measured, verdict = words(report, best_rps), (None, None)
        if policies is not None:
            measured += f"; simulated {words(predict(**load, timeout_s=4, **policies), best)}"
        if name.startswith("Gateway"):
            is_within = (_figure(report, metric, "p99") or np.inf) <= parse_slo([slo])[0].limit_s * 1000
            verdict = "90%, within the SLO", is_within and report["goodput_rps"] >= 0.9 * best_rps
        yield f"{name}, at {load['rate_rps']} req/s", measured, *verdict


def engines(folder):
    """Only simulated. None of these was among those on which the limit's constants were chosen."""
    shares, late_shares = [], []
    for seed in range(100, 120):
        case = drawn_case(seed)
        engine = {"profile": case.profile, "places": (16, 64, 256)[seed % 3], "max_num_batched_tokens": 2048}
        predict, best_rps = partial(report_of, case.workload, slo=case.slo, seed=seed, warmup_s=15, **engine), 0
        for users in sorted({round(each) for each in np.geomspace(2, 500, 36)}):
            if not (report := predict(concurrency=users, duration_s=20))["within_slo"]:
                break
            best_rps = max(best_rps, report["goodput_rps"])
        report = predict(rate_rps=2 * best_rps, duration_s=60, **_policies(1, case.slo))
        shares.append(report["goodput_rps"] / best_rps)
        late_shares.append(1 - report["goodput_rps"] / report["throughput_rps"])
    kept = sum(share >= 0.9 and late <= 0.01 for share, late in zip(shares, late_shares, strict=True))
    measured = (
        f"{kept} keep 90% within the SLO; median {np.median(shares):.0%}, least {min(shares):.0%}; "
        f"at most {max(late_shares):.1%} of the admitted were late"
    )
    yield f"{len(shares)} simulated engines drawn at random, at twice their capacity", measured, None, None

    slo, workload = "e2e:p99<=10s", Workload(output_tokens="lognormal:100,600")
    load = {"rate_rps": 70, "warmup_s": 30, "duration_s": 120, "places": 256, **ENGINE, **_policies(1, slo)}
    reports = [report_of(workload, slo=slo, seed=seed, **load) for seed in range(100, 108)]
    late = sorted(1 - each["goodput_rps"] / each["throughput_rps"] for each in reports)
    measured = f"median {np.median(late):.1%} of the admitted were late, at most {late[-1]:.1%}"
    yield f"Replies of {workload.output_tokens} tokens under {slo}, overloaded", measured, "1%", np.median(late) <= 0.01


def reach(folder):
    """Only simulated, and none of these was among those on which the constants were chosen."""
    drawn = [(traffic := drawn_traffic(seed), traffic.capacity_rps()) for seed in range(400, 424)]
    label = f"{len(drawn)} workloads that miss their SLO at any load"
    for load in (0.3, 0.6):
        unshed_rps = [traffic.report(load * rps, adaptive_limit=False)["goodput_rps"] for traffic, rps in drawn]
        shares = np.divide([traffic.report(load * rps)["goodput_rps"] for traffic, rps in drawn], unshed_rps)
        measured = f"median {np.median(shares):.0%} of the goodput without shedding, least {min(shares):.0%}"
        yield f"{label}, at {load:.0%} of their capacity", measured, "a median of 95%", np.median(shares) >= 0.95
    shares = np.divide([traffic.report(2 * rps)["goodput_rps"] for traffic, rps in drawn], unshed_rps)
    measured = f"median {np.median(shares):.0%} of that goodput at 60%, least {min(shares):.0%}"
    yield f"{label}, at twice their capacity", measured, None, None


def _policies(replicas, *slo, **chosen):
    return asdict(Settings(slo=slo, policies=chosen).policies_for(replicas))


@contextlib.contextmanager
def _stalling(process):
    """It freezes, in the middle of whatever it is doing."""
    done = threading.Event()

    def stall():
        while not done.wait(STALL_EVERY_S - STALL_S):
            process.send_signal(signal.SIGSTOP)
            done.wait(STALL_S)
            process.send_signal(signal.SIGCONT)

    (thread := threading.Thread(target=stall)).start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def _attempts_per_request(url):
    text = httpx.get(f"{url}/metrics", trust_env=False).text
    attempts, requests = (
        sum(map(float, re.findall(rf"^tailtuner_gateway_{name}_total\S* (\S+)", text, re.M)))
        for name in ("attempts", "requests")
    )
    return attempts / requests


def stall(folder):
    starts_s = np.arange(STALL_EVERY_S - STALL_S, 99, STALL_EVERY_S).tolist()
    faults = tuple(Fault(replicas=1, from_s=at_s, to_s=at_s + STALL_S, slowness=50) for at_s in starts_s)
    load = {"rate_rps": 50, "warmup_s": 2, "duration_s": 12, "seed": 1}
    predict = partial(report_of, Workload(output_tokens="16"), places=64, replicas=4, faults=faults, **load, **ENGINE)
    chosen = {"Gateway, round robin": {"router": "round-robin", "hedge": False}, "Gateway, as by default": {}}

    def gateway(policies, urls):
        return proxies.gateway(urls, *(f"--policy={key}={value or 'off'}" for key, value in policies.items()))

    by_latency = {"routing_strategy": "latency-based-routing"}
    ways = {name: partial(gateway, policies) for name, policies in chosen.items()} | {
        "nginx, least_conn": partial(proxies.nginx, folder=folder),
        "LiteLLM, latency-based": partial(proxies.litellm, folder=folder, model="demo", router=by_latency),
    }

    def words(report):
        return f"p99 TTFT {format_ms(_figure(report, 'ttft', 'p99'))}, e2e {format_ms(_figure(report, 'e2e', 'p99'))}"

    flags, baseline = "--model demo --rate 50 --warmup 2 --duration 12 --output-tokens 16 --timeout 4", None
    with contextlib.ExitStack() as stack:
        servers = [stack.enter_context(emulator(64)) for _ in range(4)]
        for name, way in _installed(ways):
            with way([each.url for each in servers]) as (url, _), _stalling(servers[0]):
                report = _bench(folder, url, flags)
                extra = _attempts_per_request(url) - 1 if name in chosen else None
            measured, verdict, baseline = words(report) + _failures(report), (None, None), baseline or report
            if name in chosen:
                predicted = predict(**_policies(4, **chosen[name]))
                predicted_extra = predicted["simulation"]["attempts_per_request"] - 1
                measured += f", {extra:.1%} more requests; simulated {words(predicted)}, {predicted_extra:.1%} more"
            if name == "Gateway, as by default":
                halves = all(
                    _figure(report, each, "p99") <= _figure(baseline, each, "p99") / 2 for each in ("ttft", "e2e")
                )
                verdict = "half of round robin, 5%", halves and extra <= 0.05 and not _failures(report)
            yield f"One of four frozen {STALL_S:g} s in {STALL_EVERY_S:g}: {name}", measured, *verdict


def measure():
    with tempfile.TemporaryDirectory() as folder:
        for part in (delay, overload, engines, reach, stall):
            if part.__name__ in os.environ.get("PERF_GATEWAY", part.__name__):
                yield from part(Path(folder))
