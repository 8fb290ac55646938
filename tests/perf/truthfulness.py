"""How far each client's p99 TTFT is from the server's own, as the rate rises. A peer stops at its first failure."""

import tempfile
from pathlib import Path

import trustme

from tests.perf.peers import PEERS, program_of
from tests.perf.rig import ON_CLIENT_CORE, timed_server
from tests.support.commands import Tailtuner

SECONDS = 10
OUR_LIMITS_MS = {100: 3, 500: 10, 1000: 10, 1250: None, 1500: None}
PEER_RATES_RPS = (10, 100, 200, 500, 1000)


def _reading(reported_ms, truth, rate_rps, limit_ms):
    error_ms = reported_ms - truth["p99_ttft_ms"]
    holds = abs(error_ms) <= limit_ms and truth["rate_rps"] >= 0.98 * rate_rps
    return f"p99 TTFT off by {error_ms:+.1f} ms, {truth['rate_rps']:.0f} req/s arrived", holds


def _ours(folder, rate_rps, limit_ms, *, secure=False):
    pem, access = None, ""
    if secure:
        authority, pem = trustme.CA(), folder / "server.pem"
        authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
        authority.cert_pem.write_to_path(folder / "ca.pem")
        access = f"--ca-cert {folder}/ca.pem --api-key perf-key --header 'X-Team: sre'"
    with timed_server(pem=pem) as (url, truth):
        report = Tailtuner(folder / "home").json(
            f"bench --url {url} {access} --rate {rate_rps} --arrivals constant --duration {SECONDS} --warmup 0 "
            "--prompt-tokens 64 --output-tokens 64",
            prefix=ON_CLIENT_CORE,
        )
        text, holds = _reading(report["ttft_ms"]["p99"], truth(), rate_rps, limit_ms or 10)
    return (
        f"tailtuner at {rate_rps} req/s{' over HTTPS' * secure}",
        f"{text}, {report['client']['cpu_share']:.0%} CPU",
        f"within {limit_ms} ms" if limit_ms else "",
        holds and not report["errors"] if limit_ms else None,
    )


def _peer(name):
    if not (program := program_of(name)):
        yield name, "not run: install it with scripts/install-peers.sh", "", None
        return
    for rate_rps in PEER_RATES_RPS:
        with tempfile.TemporaryDirectory() as folder, timed_server() as (url, truth):
            try:
                text, holds = _reading(
                    PEERS[name](program, url, rate_rps, SECONDS, Path(folder)), truth(), rate_rps, 10
                )
            except (OSError, KeyError, StopIteration, ValueError):
                text, holds = "no report", False
        yield f"{name} at {rate_rps} req/s", text, "", None
        if not holds and rate_rps >= 100:
            return


def measure():
    with tempfile.TemporaryDirectory() as folder:
        for rate_rps, limit_ms in OUR_LIMITS_MS.items():
            yield _ours(Path(folder), rate_rps, limit_ms)
        yield _ours(Path(folder), 300, 10, secure=True)
        yield _ours(Path(folder), 500, None, secure=True)
    for name in PEERS:
        yield from _peer(name)
