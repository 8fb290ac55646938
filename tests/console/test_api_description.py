"""schemathesis, seeded, against our own description. No job is executed, and nothing leaves this process."""

import os
import socket
import subprocess

import pytest
import schemathesis
from django.core.wsgi import get_wsgi_application
from django.db import transaction
from hypothesis import HealthCheck, Phase, given, settings, strategies
from schemathesis import GenerationMode
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi.checks import response_schema_conformance, status_code_conformance

from benchmarks.errors import CannotMeasure
from console.alerts import receivers
from console.alerts.services import fire
from console.targets import services as target_services
from tests.support.api import Api
from tests.support.emulators import EMULATOR

EXAMPLES = int(os.environ.get("TAILTUNER_TEST_API_EXAMPLES") or 6)  # Of each operation.
LOAD = {"concurrency": 2, "requests": 6, "warmup_s": 0, "output_tokens": "4", "slo": ["x"]}
SOUND = {  # With only two of its fields made up, a call gets past the first checks.
    **{f"POST /api/v1/{each}": LOAD | {"target": "x"} for each in ("runs", "rollouts", "proposals")},
    "POST /api/v1/studies": {"target": "x", "slo": ["x"]},
    "POST /api/v1/studies/sweep": {"target": "x", "rates": "1,2"},
    "POST /api/v1/simulations": LOAD | {"token_ms": 1},
    "POST /api/v1/targets": {"name": "new", "launch": EMULATOR},
    "PUT /api/v1/schedules/{name}": {"cron": "0 4 * * *"},
    "PUT /api/v1/gateways/{name}": {"replicas": ["x"]},
}


@pytest.fixture
def rows(target, settings):
    """One of each, so that calls get past looking things up. Returns what names them."""
    settings.API_CALLS_PER_MINUTE = 10**9
    api = Api()
    api("POST /slos", {"name": "x", "objectives": ["e2e:p99<=5s"]})
    api("POST /targets", {"name": "x", "launch": EMULATOR})
    api("POST /workloads", {"name": "x"})
    api("POST /users", {"name": "x"})
    api("PATCH /monitors/x", {"slo": ["x"]})
    api("PUT /schedules/x", {"cron": "0 3 * * *", "bench": LOAD | {"target": "x"}})
    api("PUT /receivers/x", {"format": "webhook", "url": target.url})
    api("PUT /gateways/x", {"replicas": [target.name], "slo": "x"})
    run = api.finished("POST /runs", LOAD | {"target": target.name})
    made = [
        run,
        api("POST /studies", {"target": "x", "slo": ["x"]}),
        api("POST /simulations", LOAD | {"token_ms": 1}),
        api("POST /proposals", LOAD | {"target": "x"}),
        api("POST /factsheets", {"run": run["run"]}),
        {"alert": fire("x", target=target, kind="x", severity="page", title="x").pk},
    ]
    keys = ("run", "study", "what_if", "proposal", "factsheet", "alert")
    named = {key: each[key] for key, each in zip(keys, made, strict=True)}
    return api, named | {"job": run["job"], "slo": ["x"]} | dict.fromkeys(
        ("name", "target", "gateway", "workload"), "x"
    )


@pytest.fixture
def escapes(rows, monkeypatch):
    """The two services that reach out while a call waits are stood in for, and anything else that tries is noted."""
    tried = []

    def unreachable(*_):
        raise CannotMeasure("It cannot be reached.")

    def escape(*arguments, **_):
        tried.append(arguments[1:])
        raise OSError("Nothing may leave this test.")

    monkeypatch.setattr(receivers, "send", unreachable)
    monkeypatch.setattr(target_services, "Cluster", unreachable)
    for owner, name in (
        (socket.socket, "connect"),
        (socket.socket, "connect_ex"),
        (subprocess.Popen, "_execute_child"),
    ):
        monkeypatch.setattr(owner, name, escape)
    return tried


@pytest.mark.filterwarnings("ignore:StreamingHttpResponse must consume")
@pytest.mark.timeout(60 * EXAMPLES)
def test_schemathesis_finds_no_server_error_and_no_answer_unlike_its_description(rows, escapes, monkeypatch):
    api, named = rows
    monkeypatch.setattr("django.db.backends.base.base.BaseDatabaseWrapper.close_if_unusable_or_obsolete", bool)
    schema = schemathesis.openapi.from_wsgi("/api/v1/openapi.json", get_wsgi_application())
    checks, failures, accepted = [not_a_server_error, status_code_conformance, response_schema_conformance], {}, set()

    def attempt(case, *, uses_rows):
        for values in (case.path_parameters, case.query, case.body) if uses_rows else ():
            if isinstance(values, dict):
                values |= {key: named[key] for key in values.keys() & named.keys()}
        if uses_rows and isinstance(case.body, dict) and (sound := SOUND.get(case.operation.label)):
            case.body = sound | dict(list(case.body.items())[-2:])
        with transaction.atomic():  # Each call meets the same rows.
            response = case.call(headers={"Authorization": f"Bearer {api.secret}"})
            transaction.set_rollback(True)
        try:
            case.validate_response(response, checks=checks)
        except BaseExceptionGroup as found:
            failures[case.operation.label] = f"{found.exceptions[0]} {case.path_parameters} {case.query} {case.body}"
        if response.status_code < 300:
            accepted.add(case.operation.label)

    for operation in (each.ok() for each in schema.get_all_operations()):
        cases = strategies.one_of(*(operation.as_strategy(generation_mode=mode) for mode in GenerationMode))

        @settings(max_examples=EXAMPLES, phases=[Phase.generate], suppress_health_check=list(HealthCheck))
        @given(cases, strategies.booleans())
        def try_cases(case, is_blind):
            attempt(case, uses_rows=not is_blind)

        try_cases()
    assert not failures, "\n".join(map(str, failures.items()))
    assert escapes == []
    assert len(accepted) > 50


def test_the_description_is_open_and_says_what_starts_a_job_once(client):
    description = client.get("/api/v1/openapi.json").json()
    operations = [each for methods in description["paths"].values() for each in methods.values()]
    for operation in operations:
        parameters = {each["name"]: each for each in operation["parameters"]}
        assert operation["summary"]
        assert not any(
            parameters[name]["required"] for name in parameters.keys() & {"Idempotency-Key", "limit", "after"}
        )
        if "202" in operation["responses"] and operation["operationId"] != "stop_job":
            assert "Idempotency-Key" in parameters, operation["operationId"]
    assert "1,200 calls a minute" in description["info"]["description"]
