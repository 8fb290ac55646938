"""How far each client's p99 TTFT and ITL are from the server's own, as the rate rises."""

import json
import tempfile
import time
from functools import partial
from pathlib import Path

import trustme

from tests.perf.peers import PEERS, program_of
from tests.perf.rig import ON_CLIENT_CORE, resident_mb, timed_server
from tests.support.commands import Tailtuner

SHORT_REPLIES = {"seconds": 10, "tokens": 64}
TTFT_LIMITS_MS = {100: 3, 500: 10, 1000: 10, 1250: None, 1500: None}
PEER_RATES_RPS = (10, 100, 200, 500, 1000)
STALLING = {"rate_rps": 41, "seconds": 25, "tokens": 512}  # On a server whose steps vary and stall.
TOKENS_PER_S, ITL_LIMIT_MS = 20_000, 2


def _offer(client, *, rate_rps, seconds, tokens, flags=""):
    """The client's errors in ms, the server's own account, and both in words."""
    with tempfile.TemporaryDirectory() as folder, timed_server(flags=f"--running-usage {flags}") as (url, account):
        ttft_ms, itl_ms, *remarks = client(url, rate_rps, seconds, tokens, Path(folder))
        truth = account()
    errors_ms = {"ttft": ttft_ms - truth["p99_ttft_ms"], "itl": itl_ms - truth["p99_itl_ms"]}
    figures = (
        f"p99 TTFT off by {errors_ms['ttft']:+.1f} ms (the server read requests {truth['p99_unread_ms']:.1f} ms late)",
        f"p99 ITL off by {errors_ms['itl']:+.1f} ms of {truth['p99_itl_ms']:.0f}",
        f"{truth['rate_rps']:.0f} req/s arrived, {truth['tokens_per_s']:,.0f} tokens/s",
    )
    return errors_ms, truth, ", ".join([*figures, *remarks])


def _ttft(client, rate_rps, limit_ms, flags=""):
    errors_ms, truth, text = _offer(client, rate_rps=rate_rps, flags=flags, **SHORT_REPLIES)
    return text, abs(errors_ms["ttft"]) <= limit_ms and truth["rate_rps"] >= 0.98 * rate_rps


def _itl(client):
    errors_ms, truth, text = _offer(client, flags="--steps", **STALLING)
    return text, abs(errors_ms["itl"]) <= ITL_LIMIT_MS and truth["tokens_per_s"] >= TOKENS_PER_S


def _tailtuner(home, access=""):
    def client(url, rate_rps, seconds, tokens, _):
        report = Tailtuner(home).json(
            f"bench --url {url} {access} --rate {rate_rps} --arrivals constant --duration {seconds} --warmup 0 "
            f"--prompt-tokens 64 --output-tokens {tokens}",
            prefix=ON_CLIENT_CORE,
        )
        assert not report["errors"], report["errors"]
        warned = [f"warns {each['code']}" for each in report["warnings"] if each["code"].startswith("client_")]
        return report["ttft_ms"]["p99"], report["itl_ms"]["p99"], f"{report['client']['cpu_share']:.0%} CPU", *warned

    return client


def _peak_mb(home, tokens):
    """Of all tailtuner's processes, while 400 streams are open."""
    with timed_server(gap_ms=6, flags="--steps --running-usage") as (url, _):
        line = f"bench --url {url} --concurrency 400 --requests 400 --warmup 0 --output-tokens {tokens} --json"
        process, peak_mb = Tailtuner(home).start(line, prefix=ON_CLIENT_CORE), 0
        while process.poll() is None:
            peak_mb = max(peak_mb, resident_mb(process))
            time.sleep(0.05)
    assert json.loads(process.communicate()[0])["output_tokens"] == 400 * tokens
    return peak_mb


def ours(folder):
    client = _tailtuner(folder / "home")
    text, holds = _itl(client)
    yield "tailtuner with stalls", text, f"ITL within {ITL_LIMIT_MS} ms at {TOKENS_PER_S:,} tokens/s", holds
    for rate_rps, limit_ms in TTFT_LIMITS_MS.items():
        text, holds = _ttft(client, rate_rps, limit_ms or 0)
        yield f"tailtuner at {rate_rps} req/s", text, limit_ms and f"TTFT within {limit_ms} ms", limit_ms and holds

    authority = trustme.CA()
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(folder / "server.pem")
    authority.cert_pem.write_to_path(folder / "ca.pem")
    client = _tailtuner(folder / "home", f"--ca-cert {folder}/ca.pem --api-key perf-key --header 'X-Team: sre'")
    for rate_rps, limit_ms in ((300, 10), (500, None)):
        text, holds = _ttft(client, rate_rps, limit_ms or 0, f"--pem {folder}/server.pem")
        target = limit_ms and f"TTFT within {limit_ms} ms"
        yield f"tailtuner at {rate_rps} req/s over HTTPS", text, target, limit_ms and holds

    few_mb, many_mb = (_peak_mb(folder / "home", tokens) for tokens in (500, 5000))
    text = f"{few_mb:.0f} MB, {many_mb:.0f} MB"
    yield "Peak memory for 200,000 tokens, and for 2 million", text, "within 5%", many_mb <= 1.05 * few_mb


def peer(name):
    """It stops at its first failure."""
    if not (program := program_of(name)):
        yield name, "not run: install it with scripts/install-peers.sh", "", None
        return
    for rate_rps in (None, *PEER_RATES_RPS):
        client = partial(PEERS[name], program)
        try:
            text, holds = _ttft(client, rate_rps, 10) if rate_rps else _itl(client)
        except (OSError, KeyError, StopIteration, TypeError, ValueError):
            text, holds = "no report", False
        yield f"{name} at {rate_rps} req/s" if rate_rps else f"{name} with stalls", text, "", None
        if not holds and (rate_rps or 0) >= 100:
            return


def measure():
    with tempfile.TemporaryDirectory() as folder:
        yield from ours(Path(folder))
    for name in PEERS:
        yield from peer(name)
