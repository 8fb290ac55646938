"""Each kind of kubeconfig, against a server that notes who called."""

import json
import os
import ssl
import sys
import threading
from base64 import b64encode
from http.server import BaseHTTPRequestHandler, HTTPServer
from ipaddress import ip_network

import pytest
import trustme
from lightkube import KubeConfig

from benchmarks import addresses
from benchmarks.errors import CannotMeasure
from benchmarks.launchers.kubernetes.cluster import Cluster, ClusterAway
from benchmarks.launchers.settings import Kubernetes

AUTHORITY = trustme.CA()
DEPLOYMENT = {"apiVersion": "apps/v1", "kind": "Deployment", "spec": {"selector": {}, "template": {}}}


class Api(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.calls.append((self.headers["authorization"], self.connection.getpeercert()))
        is_expired = self.headers["authorization"] in self.server.expired
        self.send_response(401 if is_expired else self.server.status)
        self.end_headers()
        self.wfile.write(self.server.body)


@pytest.fixture
def api(monkeypatch):
    for name in ("KUBECONFIG", "KUBERNETES_SERVICE_HOST"):
        monkeypatch.delenv(name, raising=False)
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    AUTHORITY.issue_cert("127.0.0.1", "api.test").configure_cert(tls)
    AUTHORITY.configure_trust(tls)
    tls.verify_mode = ssl.CERT_OPTIONAL
    with HTTPServer(("127.0.0.1", 0), Api) as server:
        server.socket = tls.wrap_socket(server.socket, server_side=True)
        server.calls, server.expired, server.status, server.body = [], [], 200, json.dumps(DEPLOYMENT).encode()
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def encoded(pem):
    return b64encode(pem.bytes()).decode()


def kubeconfig(api, user, cluster=None, name="test"):
    usual = {
        "server": f"https://127.0.0.1:{api.server_port}",
        "certificate-authority-data": encoded(AUTHORITY.cert_pem),
    }
    return json.dumps(
        {
            "clusters": [{"name": name, "cluster": usual | (cluster or {})}],
            "users": [{"name": name, "user": user}],
            "contexts": [{"name": name, "context": {"cluster": name, "user": name}}],
            "current-context": name,
        }
    )


def cluster_of(text="", context=""):
    return Cluster(Kubernetes(namespace="serving", deployment="vllm", url="", context=context), text)


def plugin(program, version="v1"):
    api_version = f"client.authentication.k8s.io/{version}"
    return {"exec": {"apiVersion": api_version, "command": sys.executable, "args": ["-Ic", program]}}


@pytest.mark.parametrize(
    ("user", "header"),
    [
        ({"token": "abc"}, "Bearer abc"),
        ({"username": "a", "password": "b"}, "Basic YTpi"),
        ({"auth-provider": {"name": "oidc", "config": {"id-token": "a.b.c"}}}, "Bearer a.b.c"),
        ({}, None),
    ],
)
def test_a_user_signs_in_and_no_proxy_is_used(api, monkeypatch, user, header):
    proxy = f"http://127.0.0.1:{api.server_port}"  # It speaks only TLS, so it would fail.
    monkeypatch.setenv("HTTPS_PROXY", proxy)
    assert cluster_of(kubeconfig(api, user, {"proxy-url": proxy})).deployment() == DEPLOYMENT
    assert api.calls == [(header, None)]


def test_a_user_shows_a_certificate(api):
    own = AUTHORITY.issue_cert("tuner.test")
    user = {"client-certificate-data": encoded(own.cert_chain_pems[0]), "client-key-data": encoded(own.private_key_pem)}
    cluster_of(kubeconfig(api, user)).deployment()
    assert api.calls[0][1]["subjectAltName"] == (("DNS", "tuner.test"),)


@pytest.mark.parametrize("version", ["v1", "v1beta1"])
def test_a_plugin_is_told_its_version_and_run_again_only_when_its_token_expires(api, version):
    program = (
        "import json, os; asked = json.loads(os.environ['KUBERNETES_EXEC_INFO']);"
        "print(json.dumps(asked | {'status': {'token': f'{asked[\"apiVersion\"]} {os.getpid()}'}}))"
    )
    cluster = cluster_of(kubeconfig(api, plugin(program, version)))
    cluster.deployment()
    cluster.deployment()
    api.expired.append(first := api.calls[0][0])
    assert cluster.deployment() == DEPLOYMENT
    assert f"/{version} " in first
    assert [header == first for header, _ in api.calls] == [True, True, True, False]


@pytest.mark.parametrize(("expiry", "runs"), [("2999-01-01T00:00:00Z", 1), ("2000-01-01T00:00:00Z", 2)])
def test_a_plugin_can_give_a_certificate_which_is_renewed_once_it_has_expired(api, tmp_path, expiry, runs):
    own = AUTHORITY.issue_cert("tuner.test")
    status = {
        "clientCertificateData": own.cert_chain_pems[0].bytes().decode(),
        "clientKeyData": own.private_key_pem.bytes().decode(),
        "expirationTimestamp": expiry,
    }
    program = f"open({str(tmp_path / 'runs')!r}, 'a').write('x'); print({json.dumps({'status': status})!r})"
    cluster = cluster_of(kubeconfig(api, plugin(program)))
    cluster.deployment()
    cluster.deployment()
    assert [certificate["subjectAltName"] for _, certificate in api.calls] == [(("DNS", "tuner.test"),)] * 2
    assert (tmp_path / "runs").read_text() == "x" * runs


def test_the_workers_own_files_are_merged(api, tmp_path, monkeypatch):
    AUTHORITY.cert_pem.write_to_path(tmp_path / "ca.crt")
    beside = {"certificate-authority-data": None, "certificate-authority": "ca.crt"}
    for file, name in (("one", "a"), ("two", "a"), ("three", "b")):
        (tmp_path / f"{file}.token").write_text(file)
        (tmp_path / file).write_text(kubeconfig(api, {"tokenFile": f"{file}.token"}, beside, name))
    monkeypatch.setenv("KUBECONFIG", os.pathsep.join(str(tmp_path / file) for file in ("none", "one", "two", "three")))
    for context in ("a", "b"):
        cluster_of(context=context).deployment()
    assert [header for header, _ in api.calls] == ["Bearer one", "Bearer three"]


def test_in_a_pod_the_service_account_signs_in(api, tmp_path, monkeypatch):
    AUTHORITY.cert_pem.write_to_path(tmp_path / "ca.crt")
    for name in ("token", "namespace"):
        (tmp_path / name).write_text("pod")
    monkeypatch.setattr(KubeConfig.from_service_account.__func__, "__defaults__", (tmp_path,))
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(api.server_port))
    cluster_of().deployment()
    assert api.calls == [("Bearer pod", None)]


def test_the_servers_certificate_is_checked_as_the_kubeconfig_says(api):
    stranger = {"certificate-authority-data": encoded(trustme.CA().cert_pem)}
    for refused in (stranger, {"certificate-authority-data": None}, {"tls-server-name": "other.test"}):
        with pytest.raises(ClusterAway, match="Check its certificate authority"):
            cluster_of(kubeconfig(api, {"token": "abc"}, refused)).deployment()
    assert api.calls == []
    for accepted in ({"tls-server-name": "api.test"}, stranger | {"insecure-skip-tls-verify": True}):
        assert cluster_of(kubeconfig(api, {"token": "abc"}, accepted)).deployment() == DEPLOYMENT


def test_the_address_is_checked_at_each_connection(api, monkeypatch):
    (cluster := cluster_of(kubeconfig(api, {"token": "abc"}))).deployment()
    monkeypatch.setattr(addresses, "_FORBIDDEN_NETWORKS", [ip_network("127.0.0.1")])
    with pytest.raises(CannotMeasure, match="never calls"):
        cluster.deployment()
    assert len(api.calls) == 1


@pytest.mark.parametrize(
    ("user", "cluster", "said"),
    [
        ({"token": "hunter22é"}, {}, "not plain ASCII"),
        ({"token": "hunter22\nx"}, {}, "cannot be reached"),
        ({"token": ["hunter22"]}, {}, "credentials cannot be loaded"),
        ({"tokenFile": "/no/such/file"}, {}, "credentials cannot be loaded"),
        ({"auth-provider": {"name": "other"}}, {}, "credentials cannot be loaded"),
        (plugin("exit('Sign in first.')"), {}, "credentials cannot be loaded.*Sign in first"),
        (plugin("print('hunter22')"), {}, "plug-in gave no token"),
        ({}, {"certificate-authority-data": "AAAA"}, "certificates cannot be read"),
        ({}, {"server": "https://127.0.0.1:port"}, "credentials cannot be loaded"),
    ],
)
def test_a_bad_kubeconfig_gets_its_cause_and_is_not_quoted(api, user, cluster, said):
    with pytest.raises(CannotMeasure, match=said) as refusal:
        cluster_of(kubeconfig(api, user, cluster)).deployment()
    assert "hunter22" not in str(refusal.value)


@pytest.mark.parametrize(
    ("status", "body", "said", "may_pass"),
    [
        (200, b"<html>Sign in", "does not answer as Kubernetes does", False),
        (302, b"Moved", "answered 302: Moved", False),
        (404, b"{}", "serving/vllm was not found", False),
        (429, b'{"message": "Slow down"}', "answered 429: Slow down", True),
        (503, b"No upstream", "answered 503: No upstream", True),
    ],
)
def test_an_answer_that_is_no_deployment_gets_its_cause(api, status, body, said, may_pass):
    api.status, api.body = status, body
    with pytest.raises(CannotMeasure, match=said) as refusal:
        cluster_of(kubeconfig(api, {"token": "abc"})).deployment()
    assert isinstance(refusal.value, ClusterAway) is may_pass


def test_entries_that_are_not_used_cost_nothing_and_a_plugin_runs_beside_its_own_file(api, tmp_path, monkeypatch):
    whole = json.loads(kubeconfig(api, plugin("print(open('login.json').read())"), {"certificate-authority": "gone"}))
    (tmp_path / "users").mkdir()
    (tmp_path / "users/login.json").write_text('{"status": {"token": "beside"}}')
    (tmp_path / "users/config").write_text(json.dumps({"users": [{"name": "odd", "user": None}, *whole.pop("users")]}))
    (tmp_path / "config").write_text(json.dumps(whole))
    monkeypatch.setenv("KUBECONFIG", f"{tmp_path / 'config'}{os.pathsep}{tmp_path / 'users/config'}")
    cluster_of().deployment()
    cluster_of(json.dumps(whole)).deployment()
    assert [header for header, _ in api.calls] == ["Bearer beside", None]
