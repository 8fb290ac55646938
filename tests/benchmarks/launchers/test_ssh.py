import json
import shlex
import socket
import sys
import uuid
from ipaddress import ip_network

import psutil
import pytest
from msgspec.structs import replace

from benchmarks import addresses
from benchmarks.engines.catalog import VLLM
from benchmarks.errors import BadInput, CannotMeasure, ServerFailed
from benchmarks.launchers import agent_client
from benchmarks.launchers.address import Address, free_port, steady_address
from benchmarks.launchers.base import Placement
from benchmarks.launchers.local import LocalDaemon
from tests.benchmarks.launchers.stub_server import STUB_SERVER
from tests.support.commands import living, wait_for
from tests.support.hosts import batch_size_at, never, processes_with, remote_host
from tests.support.sshd import new_key


def own_ssh():
    return next(each for each in psutil.Process().children() if each.name() == "ssh" and living([each]))


def test_a_test_of_the_connection_names_what_is_wrong(sshd, tmp_path):
    other = new_key(tmp_path / "other")
    other_public = " ".join(other.with_suffix(".pub").read_text().split()[:2])
    for options, said in [
        ({"ssh_key": other.read_text()}, "did not accept the key"),
        ({"ssh": replace(sshd.settings, host_key=other_public)}, "host key .* is not the one that is trusted"),
        ({"ssh": replace(sshd.settings, host_key="")}, "host key .* is not known"),
        ({"ssh": replace(sshd.settings, port=free_port())}, "cannot be reached.*Connection refused"),
    ]:
        with pytest.raises(CannotMeasure, match=said):
            remote_host(sshd=sshd, **options).examine(never)
    with pytest.raises(BadInput, match=r"'no-such-vllm' was not found.*full path"):
        remote_host("no-such-vllm serve m", sshd=sshd).examine(never)


def test_a_machine_with_no_python_or_no_tunnels_is_told_so(new_sshd, tmp_path):
    with pytest.raises(CannotMeasure, match="needs python3"):
        remote_host(sshd=new_sshd(PATH=tmp_path)).examine(never)
    host = remote_host(STUB_SERVER, sshd=new_sshd("AllowTcpForwarding no"))
    for attempt in (lambda: host.examine(never), lambda: host.start({}, never)):
        with pytest.raises(CannotMeasure, match="does not allow tunnels"):
            attempt()


def test_a_forbidden_address_is_not_connected_to(sshd, monkeypatch):
    monkeypatch.setattr(addresses, "_FORBIDDEN_NETWORKS", [ip_network("127.0.0.1")])
    with pytest.raises(CannotMeasure, match="never calls"):
        remote_host(sshd=sshd).examine(never)
    assert "Accepted" not in (sshd.folder / "log").read_text()


def test_arguments_and_variables_arrive_unchanged_despite_a_talkative_login(new_sshd, tmp_path):
    sshd = new_sshd('ForceCommand printf "welcome\\n[1]\\nhalf a line"; eval "$SSH_ORIGINAL_COMMAND"')
    words = ["a b", "$(touch x)", "`id`", "it's", '"', "*", "~", "é\n;", "", "back\\slash"]
    code = f"import json, os, sys; json.dump([os.environ['ODD'], *sys.argv[1:]], open({str(tmp_path / 'seen')!r}, 'w'))"
    with pytest.raises(ServerFailed, match="status 0"):
        remote_host("ODD='$x y' " + shlex.join([sys.executable, "-c", code, *words]), sshd=sshd).start({}, never)
    assert json.loads((tmp_path / "seen").read_text())[:-4] == ["$x y", *words]


def test_no_secret_stands_in_any_argument_list_or_stays_in_a_file(sshd, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    key, token, mark = (uuid.uuid4().hex for _ in range(3))
    host = remote_host(f"HF_TOKEN={token} {STUB_SERVER} --served-model-name {mark} --api-key {key}", sshd=sshd)
    try:
        host.start({}, never)
        (server,) = processes_with(mark)
        assert (server.environ()["HF_TOKEN"], server.environ()["VLLM_API_KEY"]) == (token, key)
        lines = " ".join(" ".join(each.info["cmdline"] or ()) for each in psutil.process_iter(["cmdline"]))
        stored = " ".join(each.read_text() for each in (sshd.folder / ".local").rglob("*") if each.is_file())
        assert not [secret for secret in (key, token) if secret in lines + stored]
        assert list(tmp_path.iterdir()) == []
    finally:
        host.stop()


@pytest.mark.parametrize("mishap", ["kill", pytest.param("suspend", marks=pytest.mark.slow)])
def test_a_broken_or_silent_connection_ends_the_trial_server(sshd, monkeypatch, mishap):
    mark = uuid.uuid4().hex
    host = remote_host(f"{STUB_SERVER} --served-model-name {mark}", sshd=sshd)
    monkeypatch.setattr(agent_client, "SILENCE_S", 4.0)
    host.start({}, never)
    connection = own_ssh()
    try:
        getattr(connection, mishap)()
        wait_for(lambda: not processes_with(mark), 15)
    finally:
        if mishap == "suspend":
            connection.kill()
    assert "connection to" in str(wait_for(host.death))
    host.stop()


def test_a_stray_whose_daemon_was_killed_is_ended_by_the_next_start(sshd):
    mark = uuid.uuid4().hex
    first, second = (remote_host(f"{STUB_SERVER} --served-model-name {mark}", sshd=sshd) for _ in range(2))
    first.start({}, never)
    (stray,) = processes_with(mark)
    stray.parent().kill()
    own_ssh().kill()
    first.stop()
    assert living([stray])
    try:
        second.start({}, never)
        assert not living([stray])
    finally:
        second.stop()


@pytest.mark.slow
def test_a_persistent_servers_tunnel_is_mended_without_a_restart(sshd, tmp_path):
    mark, placement = uuid.uuid4().hex, Placement(steady_address(), tmp_path, "persistent")
    host = remote_host(f"{STUB_SERVER} --served-model-name {mark}", sshd=sshd, placement=placement)
    try:
        url, server = host.serve({}, never).url, processes_with(mark)
        LocalDaemon(tmp_path).end()
        assert (batch_size_at(url), host.serves({})) == (None, False)
        assert (host.serve({}, never).url, processes_with(mark)) == (url, server)
        assert (url != placement.address.url, host.serve({}, never).is_tunnelled) == (True, True)
    finally:
        host.stop()
        host.retire()


def test_a_direct_server_needs_no_tunnel_and_never_takes_anothers_port(new_sshd, tmp_path):
    sshd, placement = (
        new_sshd("AllowTcpForwarding no"),
        Placement(Address("127.0.0.1", free_port()), tmp_path, "persistent"),
    )
    host = remote_host(STUB_SERVER, sshd=sshd, ssh=replace(sshd.settings, direct=True), placement=placement)
    with socket.create_server(placement.address), pytest.raises(ServerFailed, match="Cannot listen on"):
        host.serve({}, never)
    endpoint = host.serve({"max_num_seqs": 4}, never)
    assert (endpoint.url, endpoint.is_tunnelled) == (placement.address.url, False)
    host.stop()
    assert batch_size_at(placement.address.url) == 4


def test_a_flag_that_the_remote_engine_lacks_is_refused(sshd):
    program = shlex.quote(sys.executable.rpartition("/")[0] + "/tailtuner-emulator")
    host = remote_host(f"{program} serve demo", sshd=sshd, engine=VLLM.with_declared(["odd=--odd-flag"]))
    with pytest.raises(BadInput, match="has no flag --odd-flag"):
        host.check_knobs(["max_num_seqs", "odd"], never)
