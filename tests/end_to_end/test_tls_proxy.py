"""The console behind a real nginx, configured as the manual says."""

import contextlib
import shutil
import ssl
import subprocess

import httpx
import pytest
import trustme

from benchmarks.launchers.address import free_port
from tests.support.commands import wait_for
from tests.support.visitors import from_manual, live_events, start_benchmark, submit

PASSWORD = "long enough for an admin"


@contextlib.contextmanager
def nginx(folder, port, console_port):
    """Gives what a client needs to trust it."""
    if not shutil.which("nginx"):
        pytest.skip("nginx is not on PATH")
    authority, trusting = trustme.CA(), ssl.create_default_context()
    authority.configure_trust(trusting)
    certificate = authority.issue_cert("127.0.0.1")
    certificate.cert_chain_pems[0].write_to_path(folder / "chain.pem")
    certificate.private_key_pem.write_to_path(folder / "key.pem")
    server = from_manual("nginx").replace(":8000", f":{console_port}").replace("listen 443", f"listen 127.0.0.1:{port}")
    scratch = "".join(f"{kind}_temp_path {kind};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
    http = f"access_log off; {scratch} {server.replace('/etc/ssl/tailtuner', str(folder))}"
    (folder / "nginx.conf").write_text(f"daemon off; master_process off; pid pid; events {{}} http {{ {http} }}")
    with subprocess.Popen(["nginx", "-p", folder, "-c", "nginx.conf", "-e", "stderr"]) as process:
        try:
            yield trusting
        finally:
            process.terminate()


def is_ready(browser):
    with contextlib.suppress(httpx.TransportError):
        return browser.get("/healthz").status_code == 200


def test_check_deploy_is_clean_once_the_origin_is_https(tailtuner):
    assert "security.W008" in tailtuner.run("check --deploy").stderr
    tailtuner.env["TAILTUNER_TRUSTED_ORIGINS"] = "https://tailtuner.example.com"
    checked = tailtuner.run("check --deploy --fail-level DEBUG")
    assert (checked.returncode, checked.stdout.strip()) == (0, "System check identified no issues (0 silenced).")


@pytest.mark.parametrize("origin", ["tailtuner.example.com", "https://tailtuner.example.com/console"])
def test_what_is_not_an_origin_is_explained(tailtuner, origin):
    tailtuner.env["TAILTUNER_TRUSTED_ORIGINS"] = origin
    refused = tailtuner.run("runs")
    assert (refused.returncode, "is not an origin" in refused.stderr) == (2, True)


@pytest.mark.slow
def test_logging_in_and_live_pages_work_through_it(tailtuner, emulator_url, tmp_path):
    port, console_port = free_port(), free_port()
    origin = f"https://127.0.0.1:{port}"
    tailtuner.env |= {"TAILTUNER_TRUSTED_ORIGINS": origin, "TAILTUNER_PASSWORD": PASSWORD}
    with (
        nginx(tmp_path, port, console_port) as trusting,
        httpx.Client(base_url=origin, verify=trusting, trust_env=False, timeout=60) as browser,
    ):
        assert tailtuner.run("user add admin --role admin").returncode == 0
        tailtuner.json(f"target add demo --url {emulator_url}")
        tailtuner.start(f"up --port {console_port}")
        wait_for(lambda: is_ready(browser), 120)
        login = submit(browser, "/login/", username="admin", password=PASSWORD)
        assert "max-age=31536000" in login.headers["strict-transport-security"]
        assert {cookie.secure for cookie in browser.cookies.jar} == {True}
        start_benchmark(browser)
        end = next(event for event in live_events(browser, "run-1", ssl=trusting) if event["kind"] == "end")
        assert end["data"]["state"] == "completed"

    with httpx.Client(base_url=f"http://127.0.0.1:{console_port}", trust_env=False) as direct:
        assert direct.get("/runs/").headers["location"] == f"{origin}/runs/"
        assert is_ready(direct)
