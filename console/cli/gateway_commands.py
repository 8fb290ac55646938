"""The flags of `tailtuner gateway` and `tailtuner shift`."""

from typing import Any

from console.cli.flags import duration, add_json, add_command


def add_gateway(commands: Any) -> None:
    parser = add_command(
        commands,
        "gateway",
        "gateway:gateway",
        "hold an SLO on live traffic, as a proxy in front of your replicas",
        "# It finds the knee by itself, and refuses the excess with 429",
        "tailtuner gateway --upstream http://gpu-1:8000 http://gpu-2:8000 --port 8080 --slo 'e2e:p99<=2s'",
        "# From a file, which SIGHUP reloads, or live from the console",
        "tailtuner gateway --settings gateway.toml",
        "TAILTUNER_TOKEN_GATEWAY=... tailtuner gateway --console https://tailtuner.internal",
        "# A tuned concurrency for your own nginx",
        "tailtuner gateway --upstream http://gpu-1:8000 --limit 48 --export nginx",
    )
    several: dict[str, Any] = {"action": "extend", "nargs": "+", "default": [], "metavar": "URL"}
    parser.add_argument("--upstream", **several, help="the replicas of one model")
    parser.add_argument("--port", type=int, default=8080)
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--slo", action="append", default=[], metavar="SPEC", help="such as e2e:p99<=2s")
    parser.add_argument("--limit", type=int, metavar="N", help="a fixed number in flight, instead of finding one")
    parser.add_argument("--policy", action="append", default=[], metavar="NAME=VALUE", help="as for simulate")
    parser.add_argument("--fallback", **several, help="replicas to spill or degrade to")
    parser.add_argument("--fallback-model", default="", metavar="NAME", help="the model that those serve")
    parser.add_argument("--model-version", default="", metavar="TEXT", help="goes into the records")
    parser.add_argument("--instances", type=int, metavar="N", help="gateways that share the fixed limits")
    parser.add_argument("--settings", metavar="FILE", help="TOML; flags go on top of it")
    parser.add_argument("--console", metavar="URL", help="follow it, with the token in TAILTUNER_TOKEN_GATEWAY")
    parser.add_argument("--export", choices=["nginx"], help="print the limit as configuration, and exit")
    access = parser.add_argument_group("access")
    access.add_argument(
        "--caller-key", action="append", default=[], metavar="KEY", help="safer in TAILTUNER_API_KEY_CALLERS, as A,B"
    )
    access.add_argument("--upstream-key", metavar="KEY", help="for callers with a key; or TAILTUNER_API_KEY_UPSTREAM")
    access.add_argument("--ca-cert", metavar="FILE", help="a private CA of the upstreams or the console, as PEM")
    access.add_argument("--max-body-bytes", type=int, metavar="N", help="default: 16 MiB")
    access.add_argument("--timeout", type=duration, help="of silence from an upstream (default 600 s)")
    access.add_argument("--drain-timeout", type=duration, default=600.0, help="after SIGTERM (default 600 s)")
    watching = parser.add_argument_group("watching")
    watching.add_argument("--records", action="store_true", help="print one line of JSON for each request")
    watching.add_argument("--otlp", metavar="URL", help="send spans to this OTLP/HTTP collector")
    watching.add_argument("--otlp-header", action="append", default=[], metavar="'NAME: VALUE'")


def add_shift(commands: Any) -> None:
    parser = add_command(
        commands,
        "shift",
        "rollouts:shift",
        "roll out new replicas by moving a gateway's traffic to them in steps",
        "# Exit status 0 if they are promoted, 99 if the traffic is moved back, and 98 if the guard cannot tell",
        "tailtuner shift --gateway chat --to green-1 green-2 --steps 5,25,50 --duration 5m",
    )
    parser.add_argument("--gateway", required=True, metavar="NAME")
    parser.add_argument("--to", required=True, nargs="+", metavar="TARGET", help="the new replicas")
    parser.add_argument("--steps", metavar="A,B,C", help="percent of the traffic (default 5,25,50); then 100")
    parser.add_argument("--duration", type=duration, help="of each step (default 2m)")
    add_json(parser)
