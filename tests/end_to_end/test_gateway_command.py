import json
import signal
import subprocess
import sys

import httpx
import pytest

from benchmarks.launchers.address import free_port
from console.cli.main import run
from tests.support.commands import wait_for
from tests.support.gateways import CHAT, chat, gateway_command
from tests.support.nginx import NGINX, listens, running_nginx
from tests.support.scripted_server import DONE, SSE_HEAD, chunk, steady, token, whole_reply


@pytest.fixture
def http():
    with httpx.Client(trust_env=False, timeout=30) as client:
        yield client


@pytest.mark.slow
def test_it_keeps_nothing_on_disk_reloads_on_sighup_and_drains_on_sigterm(serve, tmp_path, http):
    old, new, collected = serve(), serve(steady(0, 0.2)), []
    collector = serve(routes={"/v1/traces": lambda: collected.append(1) or [whole_reply(200, {})]})
    (file := tmp_path / "gateway.toml").write_text(f'format = 1\n[[upstreams]]\nurl = "{old.url}"')
    env = {"TAILTUNER_HOME": str(tmp_path / "home"), "DATABASE_URL": "nonsense"}
    with gateway_command("--settings", file, "--records", "--otlp", collector.url, env=env) as gateway:
        assert gateway.url.startswith("http://127.0.0.1:")
        for text, said in (("nonsense", "last ones stay"), (file.read_text().replace(old.url, new.url), "Reloaded")):
            assert http.post(gateway.url + CHAT, json=chat()).status_code == 200
            file.write_text(text)
            gateway.send_signal(signal.SIGHUP)
            assert said in gateway.stderr.readline()
        with http.stream("POST", gateway.url + CHAT, json=chat(6)) as response:
            gateway.terminate()
            wait_for(lambda: not listens(httpx.URL(gateway.url).port))
            assert response.read().endswith(DONE)
        printed, errors = gateway.communicate(timeout=30)
    assert (gateway.returncode, "Traceback" in errors, bool(collected)) == (0, False, True)
    assert [json.loads(line)["upstream"] for line in printed.splitlines()] == [old.url, old.url, new.url]
    assert list(tmp_path.iterdir()) == [file]


def test_it_loads_no_django():
    code = "import sys, console.cli.main, console.cli.gateway; sys.exit('django' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


@pytest.mark.slow
def test_a_bench_goes_through_it_and_its_records_can_be_imported(tailtuner, emulator_url, tmp_path):
    with gateway_command("--upstream", emulator_url, "--slo", "e2e:p99<=60s", "--records") as gateway:
        report = tailtuner.json(f"bench --url {gateway.url} --concurrency 4 --requests 20 --warmup 0 --output-tokens 8")
        gateway.terminate()
        (file := tmp_path / "records.jsonl").write_text(gateway.communicate(timeout=30)[0])
    assert (report["requests"]["ok"], report["output_tokens"], report["source"]) == (20, 160, "simulated")
    assert tailtuner.json("workload", file)["requests"] == len(file.read_text().splitlines()) >= 20


@pytest.mark.skipif(not NGINX, reason="nginx is not installed")
def test_a_real_nginx_holds_the_exported_limit_and_streams(serve, tmp_path, capsys, http):
    servers, port = [serve(lambda _: [SSE_HEAD, chunk(token()), 99]) for _ in range(2)], free_port()
    flags = f"gateway --upstream {servers[0].url} {servers[1].url} --port {port} --limit 2 --export nginx"
    assert run(flags.split()) == 0
    url, post = f"http://127.0.0.1:{port}", {"method": "POST", "url": f"http://127.0.0.1:{port}{CHAT}", "json": chat()}
    with running_nginx(tmp_path, capsys.readouterr().out, port), http.stream(**post) as first, http.stream(**post):
        pieces = first.iter_raw()
        assert next(pieces) == token()
        refused = http.request(**post)
        assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
        assert (refused.json()["error"]["code"], [len(each.requests) for each in servers]) == ("shed", [1, 1])
        assert (http.get(f"{url}/v1/models").status_code, http.post(f"{url}/sleep").status_code) == (200, 404)
        pieces.close()
