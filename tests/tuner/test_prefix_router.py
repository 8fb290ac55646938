from collections import Counter
from unittest.mock import Mock

import pytest

from tuner.policies.dispatcher import Dispatcher
from tuner.policies.settings import Policies
from tuner.policies.traffic import Request, Upstream

POLICIES = Policies(router="prefix", retries=1, breaker_failures=1)


class Fleet:
    def __init__(self):
        self.upstreams = [Upstream(number) for number in range(4)]
        self.dispatcher = Dispatcher(Mock(), self.upstreams, POLICIES)

    def send(self, *keys, tokens=1000):
        request = Request(0, tokens * len(keys), 1, prefix=[(key, tokens) for key in keys])
        self.dispatcher.arrive(request)
        return request.attempts[0]

    def serve(self, *keys, **more):
        self.dispatcher.first_token(attempt := self.send(*keys, **more), 0)
        self.dispatcher.finished(attempt, 0, 1)
        return attempt.upstream


def test_a_system_prompt_that_all_share_is_spread_and_each_session_stays():
    fleet = Fleet()
    homes = [fleet.serve("system", number) for number in range(100)]
    assert min(Counter(homes)[each] for each in fleet.upstreams) >= 24
    assert [fleet.serve("system", number, (number, 2)) for number in reversed(range(100))] == homes[::-1]


@pytest.mark.parametrize(("tokens", "borne"), [(1000, 9), (20, 1)])
def test_a_replica_is_left_once_it_is_too_much_busier_for_what_it_saves(tokens, borne):
    fleet = Fleet()
    home = fleet.serve("a", tokens=tokens)
    assert [fleet.send("a", tokens=tokens).upstream is home for _ in range(borne + 1)] == [True] * borne + [False]


def test_a_session_leaves_a_broken_replica_for_good():
    fleet = Fleet()
    broken = fleet.serve("a")
    fleet.dispatcher.failed(fleet.send("a", "b"), 0)
    assert (home := fleet.serve("a", "b")) is not broken
    fleet.dispatcher.reconfigure(fleet.upstreams, POLICIES, 0, slo=())  # Which closes the breaker.
    assert fleet.serve("a", "b", "c") is home


def test_what_is_remembered_is_bounded_and_goes_with_a_replica_that_leaves(monkeypatch):
    monkeypatch.setattr("tuner.policies.routers._KEYS_A_REPLICA", 10)
    fleet = Fleet()
    for number in range(99):
        fleet.serve(number)
    fleet.dispatcher.reconfigure(fleet.upstreams[1:], POLICIES, 0, slo=())
    assert [len(each.prefixes) for each in fleet.upstreams] == [0, 10, 10, 10]
