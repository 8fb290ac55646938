"""Starting a preview of the response cache, and its result as tables for a page and a terminal alike."""

from typing import Any

import msgspec
from msgspec.structs import replace

from benchmarks.errors import BadInput
from benchmarks.reports.comparison import compare_reports
from benchmarks.units import format_ms, format_share
from benchmarks.workloads.schedule import shapes
from console.gateways.models import Preview
from console.gateways.requests import PreviewRequest
from console.gateways.summaries import lookups_in_words
from console.jobs.services import submit
from console.runs.services import check_run, load_job_fields, resolve
from console.targets.launchers import refresh_launch


def start_preview(request: PreviewRequest, *, created_by: str, inline: bool = False, **held: Any) -> Preview:
    """`held` is for `resolve`."""
    if request.cache.match == "off":
        raise BadInput("Say which cache to preview: exact or semantic (--cache).", field="match")
    if not request.load.rate_rps:
        raise BadInput("Give the rate at which these prompts come in production (--rate).", field="rate_rps")
    asked = resolve(request, **held)
    target, workload = asked["target"], replace(asked["workload"], in_order=True)
    if not workload.has_real_text:
        raise BadInput("Only real prompts repeat as yours do. Give a file of them (--prompts).", field="workload")
    if workload.output_lengths.first != workload.output_lengths.longest:
        raise BadInput("Requests with different limits share no reply. Give one output length.", field="workload")
    count = sum(1 + len(each.later) for each in shapes(workload, asked["load"].seed))
    load = replace(asked["load"], requests=min(request.load.requests or count, count), duration_s=None, warmup_s=0.0)
    check_run(target=target, workload=workload, load=load)
    refresh_launch(target)
    fields = load_job_fields(target, (), workload) | {"created_by": created_by, "inline": inline}
    preview = Preview(**fields, load_snapshot=msgspec.to_builtins(load))
    preview.set_cache(request.cache)
    return submit(preview)


def in_words(result: dict[str, Any]) -> dict[str, Any]:
    """A headline, notes, and tables whose first row is their head."""
    reports = plain, cached = [result["without_cache"], result["with_cache"]]
    latencies = [
        [row["label"], *(format_ms(cell["value"]) for cell in row["cells"]), row["cells"][1]["reading"]]
        for row in compare_reports(reports)
        if row["label"].lower().endswith(("ttft", "e2e"))
    ]
    failed = ["Failed requests", *(f"{each['requests']['failed']:,}" for each in reports), ""]
    pairs = [[each["asked"], each["answered"], f"{each['similarity']:.4f}"] for each in result["pairs"]]
    rate, possible, exact = (format_share(result[f"{kind}hit_rate"]) for kind in ("", "possible_", "exact_"))
    (_, before, after, change), unfit = next(row for row in latencies if row[0] == "p99 e2e"), result["not_kept"]
    return {
        "headline": f"{rate} of the requests hit. p99 e2e went from {before} to {after} ({change}).",
        "notes": [
            f"The cache began empty. {lookups_in_words(result['lookups'])} If every reply and embedding had come at "
            f"once, {possible} would have hit, and {exact} with exact matching. Latencies are {result['source']}.",
            *[f"{unfit:,} replies failed, called a tool or were too long to keep."] * bool(unfit),
            *["Read each pair. If one needed its own reply, raise the similarity or match exactly."] * bool(pairs),
            *(each["message"] for each in plain["warnings"] if not each["code"].startswith(("energy", "gaps"))),
            *(f"With the cache: {each['message']}" for each in cached["warnings"] if each["code"].startswith("client")),
        ],
        "latencies": [["Latency", "Without the cache", "With it", "Change"], *latencies, failed],
        "pairs": pairs and [["Least similar hits: asked", "Would get the reply to", "Similarity"], *pairs],
    }
