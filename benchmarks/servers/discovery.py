"""Asks a server what it serves, and says plainly what is wrong when it will not tell."""

import ssl
from typing import Any

import httpx

from benchmarks.endpoint import Endpoint
from benchmarks.errors import BadInput, CannotMeasure
from benchmarks.server_errors import error_text
from benchmarks.server_info import EMULATOR_OWNER, ServerInfo

CONTROL_TIMEOUT_S = 5.0
_ENGINES_BY_OWNER = {"vllm": "vllm", "sglang": "sglang", "llamacpp": "llama.cpp", EMULATOR_OWNER: "emulator"}


def control_client(endpoint: Endpoint) -> httpx.Client:
    """Ignores proxy variables, as the load does, so that both take the same path."""
    return httpx.Client(
        base_url=endpoint.url,
        headers=endpoint.request_headers(),
        verify=endpoint.ssl_context() if endpoint.url.startswith("https:") else False,
        timeout=CONTROL_TIMEOUT_S,
        trust_env=False,
        limits=httpx.Limits(max_keepalive_connections=0),
    )


def optional_json(client: httpx.Client, path: str, body: dict[str, Any] | None = None) -> dict[str, Any]:
    """The object from a route that not every server has; empty where there is none."""
    try:
        response = client.get(path) if body is None else client.post(path, json=body)
        value = response.json() if response.status_code == 200 else None
    except (httpx.HTTPError, ValueError):
        return {}
    return value if isinstance(value, dict) else {}


def discover(endpoint: Endpoint, model: str = "") -> ServerInfo:
    with control_client(endpoint) as client:
        models = _list_models(client, endpoint, required=not model)
        entry = _choose(models, model, endpoint)
        version = optional_json(client, "/version").get("version")
    meta = entry.get("meta")
    context = entry.get("max_model_len") or (meta.get("n_ctx") if isinstance(meta, dict) else None)
    return ServerInfo(
        model=entry["id"],
        model_source=str(entry.get("root") or "")[:300],
        engine=_ENGINES_BY_OWNER.get(str(entry.get("owned_by")), ""),
        version=str(version or "")[:100],
        context_tokens=context if isinstance(context, int) and context > 0 else None,
    )


def refusal(status: int, complaint: str, endpoint: Endpoint) -> CannotMeasure:
    if status in (401, 403):
        cause = "refused the API key" if endpoint.api_key else "wants an API key, and none was given"
        return CannotMeasure(f"{endpoint.url} {cause} (HTTP {status}). Give the key that the server was started with.")
    if 300 <= status < 400:
        return CannotMeasure(f"{endpoint.url} redirects (HTTP {status}), which is not followed. Give the final URL.")
    if status in (404, 405):
        remedy = "Check the URL and the model's name, or choose the other API (chat or completions)."
    elif status < 500 and status != 429:
        remedy = "Change the workload to suit; a model with no chat template needs the completions API."
    else:
        remedy = "Check the server's log, and try again when it is healthy."
    said = f": {endpoint.redact(complaint).rstrip('.')}" if complaint else ""
    return CannotMeasure(f"{endpoint.url} answered HTTP {status}{said}. {remedy}")


def _list_models(client: httpx.Client, endpoint: Endpoint, *, required: bool) -> list[dict[str, Any]]:
    try:
        response = client.get("/v1/models")
    except httpx.HTTPError as error:
        raise _unreachable(error, endpoint) from None
    if response.status_code not in (200, 404, 405):
        raise refusal(response.status_code, error_text(response.content), endpoint)
    try:
        models = [entry for entry in response.json()["data"] if isinstance(entry["id"], str)]
    except (ValueError, KeyError, TypeError):
        models = []
    if required and not models:
        raise CannotMeasure(
            f"{endpoint.url}/v1/models lists no model (HTTP {response.status_code}). Check that the URL is the root "
            "of an OpenAI-compatible server, or name the model yourself."
        )
    return models


def _choose(models: list[dict[str, Any]], wanted: str, endpoint: Endpoint) -> dict[str, Any]:
    if not models:
        return {"id": wanted}
    for entry in models:
        if not wanted or entry["id"] == wanted:
            return entry
    names = ", ".join(entry["id"] for entry in models[:10])
    raise BadInput(
        f"{endpoint.url} does not serve the model {wanted!r}. It serves: {names}. Name one of those, or none.",
        field="model",
    )


def _unreachable(error: httpx.HTTPError, endpoint: Endpoint) -> CannotMeasure:
    cause: BaseException = error
    while not isinstance(cause, OSError) and (deeper := cause.__cause__ or cause.__context__):
        cause = deeper
    if isinstance(cause, ssl.SSLCertVerificationError):
        detail = f"its certificate is not trusted ({cause.verify_message})"
        remedy = "Give the certificate of your CA, and use the host name that the server's certificate has."
    elif isinstance(cause, ssl.SSLError):
        detail, remedy = f"TLS failed ({cause.reason})", "If the server speaks plain HTTP, start the URL with http://."
    elif isinstance(error, httpx.TimeoutException):
        detail = f"no answer within {CONTROL_TIMEOUT_S:g} s"
        remedy = "Check the host, the port and any firewall between."
    else:
        detail = str(getattr(cause, "strerror", None) or error).rstrip(".")
        remedy = "Check that the server is running, and that the scheme, host and port are right."
    return CannotMeasure(f"Cannot reach {endpoint.url}: {endpoint.redact(detail)}. {remedy}")
