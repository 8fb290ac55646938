"""`tailtuner gateway`. It uses neither Django nor TAILTUNER_HOME."""

import logging
import os
import sys
from argparse import Namespace
from pathlib import Path

from msgspec.structs import replace

from benchmarks.addresses import check_host
from benchmarks.endpoint import Endpoint, check_api_key, normalise_url, parse_headers
from benchmarks.errors import BadInput
from benchmarks.files.document import read_text
from console.cli.inputs import given_in
from gateway.cache_settings import KEY_VARIABLE, CacheSettings
from gateway.nginx import left_out_of_nginx, nginx_configuration
from gateway.server import ServeOptions, serve
from gateway.settings import Caller, Settings, UpstreamSettings, digest_of
from gateway.settings_file import read_settings_file
from tuner.policies.settings import parse_gateway_policies


def gateway(options: Namespace) -> None:
    if not 0 <= options.port < 2**16:
        raise BadInput(f"{options.port} is not a port. Give one from 1 to 65535.")
    if options.export:
        settings = _settings(options)
        print(nginx_configuration(settings, host=options.host, port=options.port), end="")
        if left_out := left_out_of_nginx(settings):
            print(f"tailtuner: nginx gets only the limit, without {', '.join(left_out)}.", file=sys.stderr)
        return
    logging.basicConfig(format="%(asctime)s %(message)s")
    logging.getLogger("gateway").setLevel(logging.INFO)
    serve(
        ServeOptions(
            read_settings=lambda: _settings(options),
            host=options.host,
            port=options.port,
            drain_s=options.drain_timeout,
            console=_console(options) if options.console else None,
            prints_records=options.records,
            collector_url=_allowed(options.otlp) if options.otlp else "",
            collector_headers=parse_headers(options.otlp_header),
        )
    )


def _settings(options: Namespace) -> Settings:
    settings = read_settings_file(Path(options.settings)) if options.settings else Settings()
    key, ca_pem = options.upstream_key or os.environ.get("TAILTUNER_API_KEY_UPSTREAM", ""), _ca_pem(options)
    upstreams = [UpstreamSettings(url=url, version=options.model_version) for url in options.upstream]
    upstreams += [UpstreamSettings(url=url, fallback=True, model=options.fallback_model) for url in options.fallback]
    keys = [*options.caller_key, *os.environ.get("TAILTUNER_API_KEY_CALLERS", "").split(",")]
    if not all(map(str.strip, options.caller_key)):
        raise BadInput("--caller-key is empty, which would let everybody in. Give a key, or leave the flag out.")
    callers = [Caller(key_sha256=digest_of(each.encode())) for each in map(check_api_key, keys) if each]
    limit = {} if options.limit is None else {"limit": options.limit}
    numbers = {"instances": options.instances, "max_body_bytes": options.max_body_bytes, "timeout_s": options.timeout}
    embeddings_key = settings.cache.embeddings_key or os.environ.get(KEY_VARIABLE, "")
    settings = replace(
        settings,
        upstreams=(*settings.upstreams, *(replace(each, api_key=key, ca_pem=ca_pem) for each in upstreams)),
        slo=tuple(options.slo) or settings.slo,
        policies=settings.policies | parse_gateway_policies(options.policy) | limit,
        callers=(*settings.callers, *callers),
        cache=replace(settings.cache, **{"embeddings_key": embeddings_key} | given_in(options, CacheSettings)),
        **{name: value for name, value in numbers.items() if value is not None},
    ).checked()
    if not settings.sets and (options.export or not options.console):
        raise BadInput("There is nothing to forward to. Give --upstream URL, --settings FILE or --console URL.")
    for upstream in settings.upstreams:
        check_host(upstream.url)
    return settings


def _console(options: Namespace) -> Endpoint:
    if not (token := check_api_key(os.environ.get("TAILTUNER_TOKEN_GATEWAY", ""))):
        raise BadInput("--console needs the gateway's token in TAILTUNER_TOKEN_GATEWAY. Its page there makes one.")
    return Endpoint(url=_allowed(options.console), api_key=token, ca_pem=_ca_pem(options))


def _allowed(url: str) -> str:
    check_host(url := normalise_url(url))
    return url


def _ca_pem(options: Namespace) -> str:
    return read_text(Path(options.ca_cert), options.ca_cert) if options.ca_cert else ""
