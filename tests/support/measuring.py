import numpy as np

from benchmarks.endpoint import Endpoint
from benchmarks.records import Records
from benchmarks.reports.conditions import Conditions
from benchmarks.reports.summary import summarise
from benchmarks.servers.discovery import discover
from benchmarks.servers.measurement import measure
from benchmarks.slo import parse_slo
from benchmarks.workloads.spec import Load, Workload

SHORT = Workload(prompt_tokens="8", output_tokens="4")


def measured(url, *, workload=SHORT, slo=(), endpoint=None, model="", should_stop=lambda: False, **load):
    """The report and records of a real load."""
    endpoint, load, parts = Endpoint(url=url, **(endpoint or {})), Load(**load), []
    conditions, failure = measure(
        endpoint=endpoint,
        server=discover(endpoint, model),
        workload=workload,
        load=load,
        on_progress=lambda progress: parts.append(progress.records),
        should_stop=should_stop,
    )
    if failure:
        raise failure
    records = Records.join(parts)
    return summarise(records, load=load, slo=parse_slo(slo), conditions=conditions), records


def records_of(e2e_s, *, rate_rps=10, **columns):
    """Evenly spaced requests. NaN stands for one that failed."""
    e2e_s = np.asarray(e2e_s, float)
    defaults = {
        "due_s": np.arange(len(e2e_s)) / rate_rps,
        "ttft_s": e2e_s / 4,
        "prompt_tokens": 100,
        "output_tokens": 11,
        "status": np.isnan(e2e_s),
    }
    return Records.from_columns(labels=("", "http_500"), e2e_s=e2e_s, **defaults | columns)


def report_of(records, *specs, load=None, **conditions):
    load = load or Load(rate_rps=10, requests=len(records))
    return summarise(records, load=load, slo=parse_slo(specs), conditions=Conditions(**conditions))


def codes(report):
    return {warning["code"] for warning in report["warnings"]}
