"""The proxies that are measured side by side. Each takes a core of its own, and gives its URL and its process."""

import contextlib
import json
import os
import secrets
import subprocess

import httpx

from benchmarks.launchers.address import free_port
from gateway.nginx import nginx_configuration
from gateway.settings import Settings, UpstreamSettings
from tests.perf.peers import program_of
from tests.perf.rig import ON_CLIENT_CORE
from tests.support.commands import wait_for
from tests.support.gateways import CHAT, chat, gateway_command
from tests.support.nginx import NGINX, listens, running_nginx

NO_LIMIT = 4000
KEY = f"sk-{secrets.token_hex(32)}"  # LiteLLM needs one. The others pass it on, to servers that ask for none.
MISSING = {"nginx": not NGINX, "LiteLLM": not program_of("litellm")}


@contextlib.contextmanager
def direct(urls):
    yield urls[0], None


@contextlib.contextmanager
def gateway(urls, *flags):
    with gateway_command("--upstream", *urls, *flags, prefix=ON_CLIENT_CORE) as process:
        yield process.url, process


@contextlib.contextmanager
def nginx(urls, folder, **policies):
    upstreams, port = tuple(UpstreamSettings(url=url) for url in urls), free_port()
    settings = Settings(upstreams=upstreams, policies={"limit": NO_LIMIT} | policies)
    configuration = nginx_configuration(settings, host="127.0.0.1", port=port)
    with running_nginx(folder, configuration, port, ON_CLIENT_CORE) as process:
        yield f"http://127.0.0.1:{port}", process


@contextlib.contextmanager
def litellm(urls, folder, model, router=None, **parameters):
    """With one worker, and no database or logging."""
    shared = {"model": f"openai/{model}", "api_key": "none"} | parameters
    models = [{"model_name": model, "litellm_params": shared | {"api_base": f"{url}/v1"}} for url in urls]
    (path := folder / "litellm.yaml").write_text(json.dumps({"model_list": models, "router_settings": router or {}}))
    port, env = (
        free_port(),
        {
            "LITELLM_LOCAL_MODEL_COST_MAP": "True",
            "LITELLM_LOG": "ERROR",
            "LITELLM_MASTER_KEY": KEY,
            "PATH": os.environ["PATH"],
        },
    )
    command = [*ON_CLIENT_CORE, program_of("litellm"), "--config", path, "--host", "127.0.0.1", "--port", str(port)]
    with (
        (folder / "litellm.log").open("w") as log,
        subprocess.Popen(command, env=env, stdout=log, stderr=log) as process,
    ):
        try:
            wait_for(lambda: process.poll() is not None or listens(port), 600)
            assert process.poll() is None, (folder / "litellm.log").read_text()[-2000:]
            url, headers = f"http://127.0.0.1:{port}", {"authorization": f"Bearer {KEY}"}
            # Its first request loads much more code.
            httpx.post(url + CHAT, json=chat(model=model), headers=headers, timeout=300, trust_env=False)
            yield url, process
        finally:
            process.kill()
