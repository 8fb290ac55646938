import pytest

from benchmarks.errors import BadInput
from console.cli.main import run
from gateway.settings import Settings, digest_of
from gateway.settings_file import read_settings_file

UPSTREAM = '[[upstreams]]\nurl = "http://127.0.0.1:9/v1"\n'


def read(tmp_path, text, encoding="utf-8"):
    (path := tmp_path / "gateway.toml").write_text(text, encoding)
    return read_settings_file(path).checked()


def test_an_slo_alone_turns_admission_on_and_several_replicas_turn_on_the_rest():
    one, four = (Settings(slo=("e2e:p99<=2s",)).policies_for(count) for count in (1, 4))
    assert (one.adaptive_limit, one.max_queue_s, one.hedge, one.retries) == (True, 0.1, False, 0)
    assert (four.hedge, four.retries, four.breaker_failures) == (True, 1, 5)
    off = Settings(policies={"hedge": False, "retries": False, "breaker_failures": False}).policies_for(4)
    assert (off.hedge, off.retries, off.breaker_failures) == (False, 0, None)


@pytest.mark.parametrize(
    ("chosen", "name", "value"),
    [
        ({"retry_budget": 0.5}, "retries", 1),
        ({"hedge_after_s": 0.0}, "hedge", True),
        ({"spill": True}, "breaker_failures", 5),
    ],
)
def test_a_policy_that_rests_on_a_default_still_holds_when_one_replica_is_left(chosen, name, value):
    assert [getattr(Settings(policies=chosen).policies_for(count), name) for count in (2, 1, 0)] == [value] * 3


def test_a_files_limit_with_no_unit_stays_seconds(tmp_path):
    assert read(tmp_path, 'format = 1\nslo = "e2e:p99<=120"').objectives[0].limit_s == 120


def test_instances_share_the_fixed_limits():
    policies = Settings(policies={"limit": 48, "rate_limit_rps": 30}, instances=3).policies_for(1)
    assert (policies.limit, policies.rate_limit_rps) == (16, 10)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_takes_its_keys_from_variables(tmp_path, monkeypatch, encoding):
    monkeypatch.setenv("THE_KEY", "sk-1")
    text = f'format = 1\r\nslo = "e2e:p99<=2s"\n{UPSTREAM}api_key = "${{THE_KEY}}"\n[[callers]]\nkey = "${{THE_KEY}}x"'
    settings = read(tmp_path, text, encoding)
    assert (settings.upstreams[0].url, settings.upstreams[0].api_key) == ("http://127.0.0.1:9", "sk-1")
    assert (settings.callers[0].key_sha256, "sk-1" in repr(settings)) == (digest_of(b"sk-1x"), False)


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        (UPSTREAM, "format is missing"),
        ("format = 2\nnew = 1", "format 2"),
        ("format = ", "not valid TOML"),
        ("format = 1\n[policies]\nlimt = 4", "Did you mean limit"),
        ("format = 1\n[policies]\nlimit = 0", "limit is 0"),
        ("format = 1\n[policies]\nbatch_wait_s = 1", "only in simulations"),
        (f"format = 1\n{UPSTREAM}[policies]\nlimit = 1\nspill = true", "need a fallback"),
        (f"format = 1\n{UPSTREAM}{UPSTREAM}", "given twice"),
        (f'format = 1\n{UPSTREAM}api_key = "sk"', "anyone who reached the gateway"),
        (f'format = 1\n{UPSTREAM}api_key = "${{NOT_SET_HERE}}"', "NOT_SET_HERE"),
        (f"format = 1\nshares = {{blue = 1}}\n{UPSTREAM}", "each set"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, text, complaint):
    with pytest.raises(BadInput, match=complaint):
        read(tmp_path, text)


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ("", "nothing to forward to"),
        ("--upstream ftp://x", "not a server's URL"),
        ("--upstream 127.0.0.1:9 --slo fast", "not an objective"),
        ("--upstream 127.0.0.1:9 --upstream-key sk", "--caller-key"),
        ("--upstream 127.0.0.1:9 --slo e2e:p99<=1s", "cannot find a limit"),
        ("--upstream 127.0.0.1:9/prefix --limit 1", "no path"),
        ("--upstream 127.0.0.9:9 --limit 1", "never calls"),
    ],
)
def test_bad_flags_exit_2(flags, complaint, capsys, monkeypatch):
    monkeypatch.setattr("benchmarks.addresses.is_forbidden", lambda text: text == "127.0.0.9")
    assert run(["gateway", "--export", "nginx", *flags.split()]) == 2
    assert complaint in capsys.readouterr().err
