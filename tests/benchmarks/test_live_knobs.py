"""The route of live knobs, as the emulator serves it, and its client."""

import time

import httpx
import pytest
from msgspec.structs import replace

from benchmarks import live_knobs
from benchmarks.endpoint import Endpoint
from benchmarks.errors import CannotMeasure, Disturbed
from benchmarks.live_knobs import holding, read_live, set_live
from benchmarks.servers.discovery import discover
from benchmarks.vllm_plugin import NO_LIMIT, ROUTE
from tests.support.commands import wait_for
from tests.support.emulators import launched_emulator

START = {"max_num_seqs": 64, "max_num_batched_tokens": 2048, "spec_width": 3}


@pytest.fixture(scope="module")
def _server():
    with launched_emulator("--max-num-seqs", "64", "-sc", '{"num_speculative_tokens": 3}') as endpoint:
        yield endpoint


@pytest.fixture
def endpoint(_server):
    set_live(_server, START | {"max_num_queued_reqs": NO_LIMIT})
    return _server


def batch_size(endpoint):
    return read_live(endpoint).knobs["max_num_seqs"]


def test_a_server_is_described_with_the_values_in_force_and_what_is_live(endpoint):
    set_live(endpoint, {"max_num_seqs": 5})

    server = discover(endpoint)

    assert server.settings.items() >= (START | {"max_num_seqs": 5}).items()
    assert "max_num_queued_reqs" not in server.settings
    assert (server.live_limits["max_num_seqs"], server.live_limits["spec_width"]) == ((1, 64), (0, 3))
    assert server.live_problem == ""


def test_it_says_why_no_knob_is_live(endpoint, emulator_url):
    assert read_live(replace(endpoint, live_token="")) is None
    assert "refused the token" in discover(replace(endpoint, live_token="wrong")).live_problem
    assert "has no /tailtuner/knobs" in discover(Endpoint(url=emulator_url, live_token="any")).live_problem


@pytest.mark.parametrize(
    "body",
    [
        {"knobs": {"spec_width": 1, "max_num_seqs": 65}},
        {"knobs": {"spec_width": 1, "max_num_seqs": 0}},
        {"knobs": {"spec_width": 1, "prefix_caching": 1}},
        {"knobs": {"max_num_seqs": True}},
        {"knobs": {"max_num_seqs": 8.5}},
        {"knobs": {"max_num_seqs": 8}, "ttl_s": 0},
        {"knobs": {"max_num_seqs": 8}, "ttl": 30},
        [],
    ],
)
def test_a_bad_change_is_refused_whole(endpoint, body):
    answer = httpx.put(endpoint.url + ROUTE, json=body, headers={"authorization": f"Bearer {endpoint.live_token}"})
    assert (answer.status_code, read_live(endpoint).settings) == (400, START)


def test_nothing_changes_without_the_token(endpoint):
    assert httpx.put(endpoint.url + ROUTE, json={"knobs": {"max_num_seqs": 1}}).status_code == 401
    assert batch_size(endpoint) == 64


def test_a_knob_lapses_to_its_last_standing_value_and_a_change_renews_only_what_it_names(endpoint):
    set_live(endpoint, {"max_num_seqs": 32})
    set_live(endpoint, {"max_num_seqs": 8, "spec_width": 1}, ttl_s=0.3)
    set_live(endpoint, {"spec_width": 1}, ttl_s=60)

    wait_for(lambda: batch_size(endpoint) == 32)
    assert read_live(endpoint).knobs["spec_width"] == 1


def test_live_knobs_act_on_requests_and_lapse_with_nobody_asking(endpoint):
    url, body = f"{endpoint.url}/v1/completions", {"prompt": "a", "max_tokens": 2}
    with httpx.stream("POST", url, json={"prompt": "a", "max_tokens": 8000, "stream": True}):
        set_live(endpoint, {"max_num_queued_reqs": 1})
        assert httpx.post(url, json=body).status_code == 503

        began_at = time.monotonic()
        set_live(endpoint, {"max_num_queued_reqs": 2})
        set_live(endpoint, {"max_num_seqs": 1}, ttl_s=0.3)
        assert httpx.post(url, json=body, timeout=5).status_code == 200
        assert time.monotonic() - began_at > 0.3


def test_held_knobs_are_renewed_and_go_back_when_they_are_no_longer_named(endpoint):
    with holding(endpoint, {"max_num_seqs": 8, "spec_width": 0}, ttl_s=0.9) as hold:
        time.sleep(1)
        hold.check()
        hold.change({"max_num_seqs": 4})
        assert read_live(endpoint).settings == START | {"max_num_seqs": 4}
    assert read_live(endpoint).settings == START


def test_a_dead_jobs_trial_knobs_are_not_taken_for_the_servers_own(endpoint):
    set_live(endpoint, {"max_num_seqs": 2}, ttl_s=60)
    with holding(endpoint, {"max_num_seqs": 8}):
        pass
    assert batch_size(endpoint) == 64


def test_a_hold_tells_when_someone_else_has_changed_its_knobs(endpoint):
    with holding(endpoint, {"max_num_seqs": 8}, ttl_s=0.9) as hold:
        set_live(endpoint, {"max_num_seqs": 9})
        time.sleep(0.4)
        with pytest.raises(Disturbed, match="lost max_num_seqs 8"):
            hold.check()


def test_a_hold_tells_when_it_could_not_renew_in_time(endpoint, monkeypatch):
    def unreachable(*_):
        raise CannotMeasure("No answer.")

    with holding(endpoint, {"max_num_seqs": 8}, ttl_s=0.1) as hold:
        monkeypatch.setattr(live_knobs, "_exchange", unreachable)
        time.sleep(0.2)
        with pytest.raises(Disturbed, match="could not be renewed"):
            hold.check()
