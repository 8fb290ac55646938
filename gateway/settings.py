"""What a gateway is told, whether by flags, a file or the console."""

import hashlib
import math
import re
from typing import Any

import msgspec
from msgspec.structs import replace

from benchmarks.endpoint import Endpoint, check_api_key, normalise_url, parse_headers, trusting
from benchmarks.errors import BadInput
from benchmarks.options import check_ranges
from benchmarks.slo import Slo, parse_slo
from benchmarks.units import DAY_S
from gateway.cache_settings import CacheSettings
from tuner.policies.settings import Policies
from tuner.validation import convert, within

FORMAT = 1
MAIN_SET = "main"

_LONGEST_QUEUE_S = 0.1
_QUEUE_SHARE_OF_LIMIT = 0.05
_FOR_SEVERAL_REPLICAS = {"router": "latency", "hedge": True, "retries": 1, "breaker_failures": 5}
_RETRY_BUDGET = 0.2
_SIMULATED_ONLY = (
    "adaptive_bins",
    "adaptive_batch",
    "batch_wait_s",
    "prediction_error",
    "reserve_replicas",
    "straggler_factor",
)
_RANGES = {"instances": (1, 10_000), "max_body_bytes": (1024, 2**30), "timeout_s": (1, DAY_S)}


class UpstreamSettings(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    url: str
    set: str = MAIN_SET  # Each set has a limit of its own, and a share of the traffic.
    fallback: bool = False
    draining: bool = False  # It finishes what it has, and gets no more.
    model: str = ""  # Replaces the model that a request names.
    version: str = ""  # Goes into the records.
    api_key: str = ""
    headers: dict[str, str] = {}
    ca_pem: str = ""

    def __repr__(self) -> str:
        return f"UpstreamSettings({self.url})"

    @property
    def endpoint(self) -> Endpoint:
        return Endpoint(url=self.url, api_key=self.api_key, headers=self.headers, ca_pem=self.ca_pem)

    def checked(self) -> "UpstreamSettings":
        parse_headers([f"{name}: {value}" for name, value in self.headers.items()])
        if self.ca_pem:
            trusting(self.ca_pem)
        return replace(self, url=normalise_url(self.url), api_key=check_api_key(self.api_key))


class Caller(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    key_sha256: str
    cohort: str = ""  # If given, the caller cannot claim another.


class Settings(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    format: int = FORMAT
    upstreams: tuple[UpstreamSettings, ...] = ()
    shares: dict[str, float] = {}  # By set. They are needed only for several.
    slo: tuple[str, ...] = ()
    policies: dict[str, Any] = {}  # Those that were chosen. `false` turns a default off.
    callers: tuple[Caller, ...] = ()
    instances: int = 1  # Gateways that share these limits.
    max_body_bytes: int = 16 * 2**20
    timeout_s: float = 600.0  # Of silence from an upstream.
    cache: CacheSettings = CacheSettings()

    @property
    def objectives(self) -> Slo:
        return parse_slo(self.slo)

    @property
    def sets(self) -> list[str]:
        return list(dict.fromkeys(each.set for each in self.upstreams if not each.fallback))

    def policies_for(self, replicas: int) -> Policies:
        """The defaults that suit so many replicas, under what was chosen, cut to one instance's part."""
        chosen, slo = self.policies, self.objectives
        defaults = _default_policies(chosen, slo, replicas)
        values = {name: value for name, value in (defaults | chosen).items() if value is not False}
        policies = convert(values, Policies, field="policies")
        policies.check(slo)
        return replace(
            policies,
            limit=policies.limit and math.ceil(policies.limit / self.instances),
            degrade_above=policies.degrade_above and math.ceil(policies.degrade_above / self.instances),
            rate_limit_rps=policies.rate_limit_rps and policies.rate_limit_rps / self.instances,
        )

    def checked(self) -> "Settings":
        check_format(self.format)
        check_ranges(self, _RANGES)
        upstreams = []
        for number, upstream in enumerate(self.upstreams):
            with within(f"upstreams[{number}]."):
                upstreams.append(upstream.checked())
            if [each.url for each in upstreams].count(upstreams[-1].url) > 1:
                raise BadInput(f"{upstreams[-1].url} is given twice. Name each upstream once.", field="upstreams")
        self._check_shares()
        self._check_policies()
        self._check_keys()
        return replace(self, upstreams=tuple(upstreams), cache=self.cache.checked())

    def _check_shares(self) -> None:
        shares = self.shares.values()
        if (self.shares or len(self.sets) > 1) and not (
            self.shares.keys() == set(self.sets) and all(0 <= share <= 100 for share in shares) and sum(shares) > 0
        ):
            raise BadInput(
                f"shares must give each set ({', '.join(self.sets)}) a weight from 0 to 100, and not all of them 0.",
                field="shares",
            )

    def _check_policies(self) -> None:
        policies = self.policies_for(len(self.upstreams))
        if name := next((name for name in _SIMULATED_ONLY if self.policies.get(name)), None):
            raise BadInput(f"policies.{name} exists only in simulations. Leave it out.", field=f"policies.{name}")
        if self.upstreams and policies.uses_fallback != any(each.fallback for each in self.upstreams):
            raise BadInput(
                "policies.spill, and degrading to a smaller model, need a fallback upstream, and nothing else uses "
                "one. Give both, or neither.",
                field="policies",
            )

    def _check_keys(self) -> None:
        if not all(re.fullmatch("[0-9a-f]{64}", caller.key_sha256) for caller in self.callers):
            raise BadInput("A caller's key_sha256 is not 64 hexadecimal digits in lower case.", field="callers")
        if not self.callers and any(each.api_key or each.headers for each in self.upstreams):
            raise BadInput(
                "An upstream has stored credentials, which anyone who reached the gateway could then use. Give "
                "callers a key (--caller-key), or leave the credentials out: each caller's own are passed on.",
                field="callers",
            )


def _default_policies(chosen: dict[str, Any], slo: Slo, replicas: int) -> dict[str, Any]:
    """A default that a chosen policy needs stays on with one replica, or draining the other would be refused."""
    is_set = {name for name, value in chosen.items() if value is not False and value is not None}
    defaults: dict[str, Any] = dict(_FOR_SEVERAL_REPLICAS) if replicas > 1 or "hedge_after_s" in is_set else {}
    if "retry_budget" in is_set:
        defaults["retries"] = _FOR_SEVERAL_REPLICAS["retries"]
    if chosen.get("retries", defaults.get("retries")):
        defaults["retry_budget"] = _RETRY_BUDGET
    defaults["adaptive_limit"] = bool(slo) and not chosen.get("limit")
    if chosen.get("limit") or chosen.get("adaptive_limit", defaults["adaptive_limit"]):
        waits_s = (_QUEUE_SHARE_OF_LIMIT * each.limit_s for each in slo if each.metric in ("ttft", "e2e"))
        defaults["max_queue_s"] = min([_LONGEST_QUEUE_S, *waits_s])
    elif "spill" in is_set:
        defaults["breaker_failures"] = _FOR_SEVERAL_REPLICAS["breaker_failures"]
    return defaults


def check_format(number: object) -> None:
    if number != FORMAT:
        raise BadInput(
            f"The settings are in format {number!r}, and this gateway reads format {FORMAT}.", field="format"
        )


def digest_of(key: bytes) -> str:
    return hashlib.sha256(key).hexdigest()
