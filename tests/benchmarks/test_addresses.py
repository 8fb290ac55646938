"""Real forbidden addresses go only to the check, which opens no socket. Where a client is tried, loopback plays one."""

import ssl
from ipaddress import ip_network

import pytest
import trustme

from benchmarks import addresses
from benchmarks.addresses import check_host
from benchmarks.endpoint import Endpoint
from benchmarks.errors import BadInput, CannotMeasure
from benchmarks.load.__main__ import _resolve as load_peer
from benchmarks.power.meters import MeterFailed, PageMeter
from benchmarks.servers.discovery import discover
from tests.support.measuring import measured
from tests.support.resolver import stand_in_resolver
from tests.support.scripted_server import steady, whole_reply

SPELLINGS = """
169.254.169.254 169.254.0.1 169.254.169.254. 2852039166 0xa9fea9fe 0251.0376.0251.0376 169.254.43518 169.16689662
0xA9.254.0251.254 １６９。２５４。１６９。２５４ [::ffff:169.254.169.254] [::ffff:a9fe:a9fe]
[::a9fe:a9fe] [::ffff:0:a9fe:a9fe]
[64:ff9b::a9fe:a9fe] [2002:a9fe:a9fe::] [2001:0:1:1::5601:5601] [fe80::1] [FE80::1%25eth0] [febf::1] [fd00:ec2::254]
[fd20:ce::254] 100.100.100.200 168.63.129.16 192.0.0.192 metadata.google.internal Metadata.Google.Internal.
"""
ORDINARY = "127.0.0.1 localhost 10.0.0.5 169.253.255.255 169.255.0.0 100.100.100.201 [::1] [fd00::1] [::ffff:10.0.0.5]"


@pytest.fixture(autouse=True)
def names(monkeypatch):
    return stand_in_resolver(monkeypatch)


def counting(calls, reply):
    return lambda: calls.append(1) or [reply]


@pytest.mark.parametrize("host", SPELLINGS.split())
def test_a_forbidden_address_is_refused_however_it_is_spelled(host):
    with pytest.raises(BadInput, match="link-local or cloud-metadata"):
        check_host(f"http://{host}:8000/v1")


def test_other_addresses_pass_and_so_does_a_name_that_only_a_worker_knows():
    for host in ORDINARY.split():
        assert addresses.allowed_addresses(host.strip("[]"), 80)
    check_host("http://unknown.test")


@pytest.mark.parametrize("address", ["169.254.169.254", "::ffff:169.254.169.254", "fe80::1"])
def test_a_name_is_refused_if_any_of_its_addresses_is(names, address):
    names["mixed.test"] = ["10.0.0.5", address]
    with pytest.raises(BadInput, match="resolves to"):
        check_host("https://mixed.test")


def test_every_client_checks_again_when_it_connects(names, serve, monkeypatch):
    calls = []
    server = serve(routes=dict.fromkeys(["/v1/models", "/metrics"], counting(calls, whole_reply(200, {}))))
    url = server.url.replace("127.0.0.1", "fickle.test")
    monkeypatch.setattr(addresses, "_FORBIDDEN_NETWORKS", [ip_network("127.0.0.1")])
    check_host(url)
    names["fickle.test"] = ["127.0.0.1"]
    with pytest.raises(CannotMeasure, match=r"never calls\. Give the server's own address"):
        discover(Endpoint(url=url))
    with pytest.raises(MeterFailed, match="never calls"):
        PageMeter(f"{url}/metrics").read()
    with pytest.raises(OSError, match="never calls"):
        load_peer(Endpoint(url=url))
    assert calls == []


def test_the_checked_address_is_dialled_and_the_certificate_is_still_held_to_the_name(names, serve):
    authority, tls = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("right.test").configure_cert(tls)
    url, ca_pem = serve(tls=tls).url, authority.cert_pem.bytes().decode()
    names["right.test"] = names["wrong.test"] = ["127.0.0.1"]
    assert discover(Endpoint(url=url.replace("127.0.0.1", "right.test"), ca_pem=ca_pem)).model == "scripted"
    with pytest.raises(CannotMeasure, match="not trusted"):
        discover(Endpoint(url=url.replace("127.0.0.1", "wrong.test"), ca_pem=ca_pem))


@pytest.mark.parametrize("status", [302, 307])
def test_no_client_follows_a_redirect_to_another_origin(serve, status):
    calls = []
    elsewhere = serve(routes={"/moved": counting(calls, whole_reply(200, {}))})
    moved = f"HTTP/1.1 {status} X\r\nlocation: {elsewhere.url}/moved\r\ncontent-length: 0\r\n\r\n".encode()
    server = serve(lambda request: [moved], routes=dict.fromkeys(["/v1/models", "/metrics"], lambda: [moved]))
    with pytest.raises(CannotMeasure, match="is not followed"):
        discover(Endpoint(url=server.url, api_key="sk-kept"))
    with pytest.raises(MeterFailed, match=f"HTTP {status}"):
        PageMeter(f"{server.url}/metrics").read()
    redirecting = serve(lambda request: steady()(request) if request.number < 4 else [moved])
    report, _ = measured(redirecting.url, concurrency=1, requests=8)
    assert [error["kind"] for error in report["errors"]] == [f"http_{status}"]
    assert calls == []
