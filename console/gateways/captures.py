"""Real traffic as a run, which has a factsheet, and as a workload to tune for."""

import io
import time
from collections import Counter
from datetime import UTC, datetime, timedelta

import msgspec
from django.db.models import F, Sum
from django.db.models.functions import Floor
from django.utils import timezone

from benchmarks.errors import BadInput
from benchmarks.files.options import ReadOptions
from benchmarks.reports.warnings import warning
from benchmarks.server_info import ServerInfo
from benchmarks.units import DAY_S, HOUR_S
from benchmarks.workloads.spec import DEFAULT_DURATION_S, Load, Workload
from console.gateways.models import Gateway
from console.gateways.traffic import conditions_of, traffic_of
from console.runs.imports import store_imported
from console.runs.models import Run
from console.runs.requests import fresh_seed
from console.runs.services import load_job_fields
from console.studies.models import Study
from console.studies.services import start_study
from console.targets.models import Target
from console.workloads.models import StoredWorkload
from console.workloads.services import store_file
from gateway.messages import GENERATING
from gateway.records import Record, as_records
from tuner.searches import SearchSpec

_FIRST_CONCURRENCY = 8


def save_as_run(gateway: Gateway, *, hours: float, created_by: str) -> Run:
    traffic = [each for each in traffic_of(gateway, time.time() - hours * HOUR_S) if each.is_judged]
    if not traffic:
        raise BadInput(f"{gateway} has no records from that time. Send it requests, or choose a longer time.")
    records, conditions = as_records(traffic, start_s=traffic[0].start_s), conditions_of(traffic)
    first, last = (f"{datetime.fromtimestamp(traffic[place].start_s, UTC):%Y-%m-%d %H:%M}" for place in (0, -1))
    origin = f"the real traffic of the gateway {gateway}, {first} to {last} UTC"
    workload = Workload(prompt_tokens=_span(traffic, "prompt_tokens"), output_tokens=_span(traffic, "output_tokens"))
    target = Target(name=gateway.name, model_revision=", ".join(_commonest(traffic, "version"))[:200])
    models = _commonest(traffic, "model")
    run = Run(
        **load_job_fields(target, gateway.slo, workload) | {"simulated": conditions.source == "simulated"},
        load_snapshot=msgspec.to_builtins(Load(requests=len(records))),
        server=msgspec.to_builtins(ServerInfo(model=", ".join(models))) if models else None,
        imported_from=origin,
        created_by=created_by,
    )
    warnings = _caveats(gateway, traffic, origin)
    return store_imported(run, records, conditions, warnings=warnings, source={"gateway": gateway.name})


def yesterdays_workload(gateway: Gateway) -> StoredWorkload:
    """Its busiest hour, since that is what the settings have to carry."""
    day = (timezone.now() - timedelta(days=1)).astimezone(UTC).replace(hour=0, minute=0, second=0, microsecond=0)
    batches = gateway.batches.filter(ended_s__gte=day.timestamp(), ended_s__lt=day.timestamp() + DAY_S)
    hours = batches.values(hour=Floor(F("ended_s") / HOUR_S)).annotate(requests=Sum("count")).order_by("-requests")
    from_s = float(hours[0]["hour"]) * HOUR_S if hours else day.timestamp()
    traffic = traffic_of(gateway, from_s, from_s + HOUR_S)
    if not any(map(_has_true_length, traffic)):
        raise BadInput(
            f"{gateway} has no record of a reply from yesterday ({day:%Y-%m-%d}, UTC) to tune for. "
            "Save today's traffic as a workload instead."
        )
    return _store_trace(traffic, f"{gateway.name[:70]}, {datetime.fromtimestamp(from_s, UTC):%Y-%m-%d %H:00} UTC")


def save_as_workload(gateway: Gateway, *, hours: float) -> StoredWorkload:
    traffic = traffic_of(gateway, time.time() - hours * HOUR_S)
    if not any(map(_has_true_length, traffic)):
        raise BadInput(f"{gateway} has no record of a reply from that time. Send it requests, or choose a longer time.")
    first, last = (datetime.fromtimestamp(traffic[place].start_s, UTC) for place in (0, -1))
    return _store_trace(traffic, f"{gateway.name[:60]}, {first:%Y-%m-%d %H:%M:%S} to {last:%H:%M:%S} UTC")


def _store_trace(records: list[Record], name: str) -> StoredWorkload:
    traffic = [each for each in records if each.is_judged]
    lengths = [each.output_tokens for each in traffic if _has_true_length(each)]
    rows = [
        {
            "start_s": round(each.start_s - traffic[0].start_s, 6),
            "prompt_tokens": max(each.prompt_tokens, 1),
            # A request that was refused was demand too, and gets the length of another's reply.
            "output_tokens": each.output_tokens if _has_true_length(each) else lengths[number % len(lengths)],
            "cohort": each.cohort,
        }
        for number, each in enumerate(traffic)
        if each.operation in ("", *GENERATING)
    ]
    source = io.BytesIO(msgspec.json.Encoder().encode_lines(rows))
    file, _, _ = store_file(source, name=f"{name}.jsonl", expect="trace", options=ReadOptions())
    return StoredWorkload.objects.update_or_create(name=name, defaults={"file": msgspec.to_builtins(file)})[0]


def tune_staging(gateway: Gateway, workload: StoredWorkload, *, created_by: str) -> Study:
    if not gateway.staging or gateway.staging.memberships.exists():
        raise BadInput("Choose a target to tune that takes no live traffic. Name it as staging to skip this step.")
    return start_study(
        SearchSpec(start={"concurrency": _FIRST_CONCURRENCY}, length_is_free=True, budget_is_free=True),
        target=gateway.staging,
        slo=gateway.slo,
        workload=workload.workload,
        load=Load(duration_s=DEFAULT_DURATION_S, clip_to_context=True, seed=fresh_seed()),
        created_by=created_by,
    )


def _has_true_length(request: Record) -> bool:
    return request.is_judged and request.status == "ok" and request.output_tokens > 0 and not request.degraded


def _span(traffic: list[Record], name: str) -> str:
    counts = [min(max(getattr(each, name), 1), 2_000_000) for each in traffic if each.status == "ok"] or [1]
    return "..".join(map(str, dict.fromkeys([min(counts), max(counts)])))


def _commonest(traffic: list[Record], name: str) -> list[str]:
    return [text for text, _ in Counter(filter(None, (getattr(each, name) for each in traffic))).most_common(3)]


def _caveats(gateway: Gateway, traffic: list[Record], origin: str) -> list[dict[str, str]]:
    said = f"This is {origin}. Times count from a request's arrival there."
    said += " Callers' own errors, cancellations and any hits of the response cache are left out."
    instances = gateway.instances.filter(seen_s__gte=traffic[0].start_s)
    if dropped := instances.aggregate(count=Sum("dropped"))["count"]:
        said += f" Its instances have lost {dropped:,} records, perhaps from this time."
    found = [warning("real_traffic", said)]
    if degraded := sum(bool(each.degraded) and each.status == "ok" for each in traffic):
        found.append(
            warning("degraded", f"{degraded:,} replies were capped or came from the fallback, and count as successes.")
        )
    return found
