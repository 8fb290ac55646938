"""A fixed limit as nginx configuration, for teams that keep their own proxy."""

import re
from urllib.parse import urlsplit

from benchmarks.errors import BadInput
from gateway.messages import KEYED_PATHS, ROUTES
from gateway.settings import Settings

_EXPORTED = {"limit", "router"}
_TEMPLATE = """\
# Include this in nginx's http block. It admits {limit} requests at a time, and refuses the rest with 429.
limit_conn_zone $server_port zone={name}:64k;

upstream {name} {{
    zone {name}_replicas 256k;
{balance}{servers}
    keepalive {limit};
    keepalive_timeout 3s;
}}

server {{
    listen {listen};
    client_max_body_size {max_body_bytes};

    proxy_http_version 1.1;
    proxy_set_header Connection "";
    proxy_set_header Host {host};
    proxy_buffering off;
    proxy_read_timeout {timeout_s:.0f}s;
{tls}
    location ~ ^({limited})$ {{
        limit_conn {name} {limit};
        limit_conn_status 429;
        error_page 429 @full;
        proxy_pass {scheme}://{name};
    }}

    location ~ ^({unlimited})$ {{
        proxy_pass {scheme}://{name};
    }}

    location @full {{
        default_type application/json;
        add_header Retry-After 1 always;
        return 429 '{{"error":{{"message":"The servers are full. Try again shortly.","code":"shed"}}}}';
    }}

    location / {{
        return 404;
    }}
}}
"""
_TLS = """\
    proxy_ssl_server_name on;
    proxy_ssl_name {name};
    proxy_ssl_verify on;
    proxy_ssl_verify_depth 4;
    proxy_ssl_trusted_certificate /etc/ssl/certs/ca-certificates.crt; # Or your own CA's.
"""


def nginx_configuration(settings: Settings, *, host: str, port: int) -> str:
    upstreams = [urlsplit(each.url) for each in settings.upstreams if not (each.fallback or each.draining)]
    policies = settings.policies_for(len(upstreams))
    if not policies.limit:
        raise BadInput("nginx cannot find a limit by itself. Give one (--limit), such as a study's best concurrency.")
    if policies.router == "prefix":
        raise BadInput("nginx cannot route by a prompt's prefix. Run the gateway, or choose another router.")
    schemes, names = {each.scheme for each in upstreams}, {each.hostname for each in upstreams}
    if len(schemes) != 1 or any(each.path for each in upstreams) or (schemes == {"https"} and len(names) > 1):
        raise BadInput("nginx needs upstreams of one scheme, with no path, and for HTTPS under one host name.")
    if len(settings.sets) > 1:
        raise BadInput("nginx gets one set of upstreams. Export when the traffic is on one.")
    for address in (host, *(each.netloc for each in upstreams)):
        if not re.fullmatch(r"[\w.:\[\]-]+", address):
            raise BadInput(f"{address!r} is not an address that nginx can read.")
    scheme = schemes.pop()
    default_port = ":443" if scheme == "https" else ""
    routes = {path.decode(): route.operation for path, route in ROUTES.items() if path.startswith(KEYED_PATHS)}
    return _TEMPLATE.format(
        limited="|".join(path for path in routes if routes[path]),
        unlimited="|".join(path for path in routes if not routes[path]),
        name=f"tailtuner_{port}",
        limit=policies.limit,
        balance="" if policies.router == "round-robin" else "    least_conn;\n",
        servers="\n".join(f"    server {each.netloc}{'' if each.port else default_port};" for each in upstreams),
        listen=f"[{host}]:{port}" if ":" in host else f"{host}:{port}",
        max_body_bytes=settings.max_body_bytes,
        timeout_s=settings.timeout_s,
        host=upstreams[0].netloc if len(names) == 1 else "$host",
        tls=_TLS.format(name=upstreams[0].hostname) if scheme == "https" else "",
        scheme=scheme,
    )


def left_out_of_nginx(settings: Settings) -> list[str]:
    names = [f"policies.{name}" for name, value in settings.policies.items() if value and name not in _EXPORTED]
    names += ["the response cache"] * (settings.cache.match != "off")
    return [*names, *(["callers' keys and stored credentials"] if settings.callers else [])]
