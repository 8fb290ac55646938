"""Engines and long-tailed traffic drawn at random, to hold the gateway's admission to."""

from dataclasses import dataclass, replace

import numpy as np
from msgspec.structs import asdict

from gateway.settings import Settings
from tests.support.engine_suite import drawn_case
from tests.support.simulating import endings_of, report_of, trace_of

KINDS = ("a few long prompts", "lognormal prompts", "lognormal replies", "both, and two objectives")


@dataclass(frozen=True, kw_only=True)
class Traffic:
    seed: int
    engine: dict
    prompts: np.ndarray
    outputs: np.ndarray
    slo: str

    def capacity_rps(self, requests=1000):
        at_once = trace_of(np.zeros(requests), self.outputs[:requests], prompts=self.prompts[:requests])
        return requests / max(endings_of(at_once, **self.engine))

    def report(self, rate_rps, **chosen):
        """Behind a gateway that was given only the SLO and these policies. The first fifth warms it up."""
        starts_s = np.cumsum(np.random.default_rng(self.seed).exponential(1 / rate_rps, len(self.prompts)))
        policies = Settings(slo=(self.slo,), policies=chosen).policies_for(self.engine["replicas"])
        workload, warmup_s = trace_of(starts_s, self.outputs, prompts=self.prompts), starts_s[len(starts_s) // 5]
        return report_of(workload, slo=self.slo, warmup_s=float(warmup_s), **self.engine, **asdict(policies))


def drawn_traffic(seed, *, is_in_reach=False, requests=4000):
    """Out of reach, 1 to 10% of its requests miss the SLO on an idle server. In reach, none takes half of it there."""
    rng, kind = np.random.default_rng([seed, 1]), seed % len(KINDS)
    profile = replace(drawn_case(seed).profile, context_tokens=40_000, kv_tokens=int(rng.choice([2e5, 1e6])))
    share = rng.uniform(0.01, 0.1)
    prompts = rng.lognormal(np.log(rng.uniform(200, 1000)), 1.2 if kind in (1, 3) else 0.4, requests)
    outputs = rng.lognormal(np.log(rng.uniform(30, 300)), 0.9 if kind in (2, 3) else 0.4, requests)
    if kind == 0:
        prompts = np.where(rng.random(requests) < share, rng.uniform(8000, 30_000, requests), prompts)
    if is_in_reach:
        prompts, outputs = (each.clip(0, np.quantile(each, 0.9)) for each in (prompts, outputs))
    prompts, outputs = prompts.clip(1, 30_000).astype(int), outputs.clip(2, 4000).astype(int)
    first_s = np.ceil(prompts / 2048) * profile.step_s + prompts * profile.prefill_token_s
    whole_s = first_s + outputs * (profile.step_s + profile.sequence_s + prompts * profile.cached_token_s)
    alone_s = {"ttft": first_s} if kind < 2 else {"e2e": whole_s} | ({"ttft": first_s} if kind == 3 else {})
    limits_s = {
        metric: (2 + seed % 3) * times_s.max() if is_in_reach else np.quantile(times_s, 1 - 0.9 * share)
        for metric, times_s in alone_s.items()
    }
    engine = {"places": int(rng.choice([32, 64, 256])), "replicas": int(rng.choice([1, 1, 2, 4])), "seed": seed}
    return Traffic(
        seed=seed,
        engine=engine | {"profile": profile, "max_num_batched_tokens": 2048, "timeout_s": 80_000},
        prompts=prompts,
        outputs=outputs,
        slo=",".join(f"{metric}:p99<={limit_s:.3f}s" for metric, limit_s in limits_s.items()),
    )
