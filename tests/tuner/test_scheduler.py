import dataclasses
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tuner.engine.prefix_cache import Stretches
from tuner.engine.profiles import EngineSettings, Profile
from tuner.engine.scheduler import Scheduler, Sequence

TEXTBOOK = Profile(
    step_s=1,
    sequence_s=0,
    prefill_token_s=0,
    cached_token_s=0,
    draft_token_s=0,
    acceptance=0.8,
    kv_tokens=1000,
    context_tokens=200,
)


def played(sequences, *, profile=TEXTBOOK, within_s=0.0, **settings):
    """Each sequence's times of first and last token, and the scheduler."""
    scheduler, now_s, firsts, lasts = Scheduler(profile, EngineSettings(**settings)), 0.0, {}, {}
    for sequence in sequences:
        scheduler.add(sequence)
    while not scheduler.is_idle:
        step = scheduler.advance(within_s)
        now_s += step.duration_s
        assert not firsts.keys() & step.started
        assert not lasts.keys() & step.finished
        firsts |= dict.fromkeys(step.started, now_s)
        lasts |= dict.fromkeys(step.finished, now_s)
    return [(firsts[each], lasts[each]) for each in sequences], scheduler


def test_a_waiting_request_joins_the_batch_as_soon_as_a_place_is_free():
    times, _ = played([Sequence(10, 2), Sequence(10, 5), Sequence(10, 2)], max_num_seqs=2)
    assert times == [(1, 2), (1, 5), (3, 4)]


def test_a_long_prompt_is_chunked_around_the_decoding():
    times, _ = played([Sequence(1, 9), Sequence(45, 1)], max_num_seqs=4, max_num_batched_tokens=16)
    assert times == [(1, 9), (3, 3)]


def test_a_full_cache_preempts_the_newest_and_it_still_finishes():
    small = dataclasses.replace(TEXTBOOK, kv_tokens=201)
    times, scheduler = played([Sequence(50, 100), Sequence(50, 100)], profile=small)
    assert (times[0], scheduler.counters.preemptions) == ((1, 100), 1)
    assert times[1][1] > 140


@pytest.mark.parametrize(("caching", "first_s"), [(True, 12), (False, 20)])
def test_a_cached_prefix_is_not_computed_again(caching, first_s):
    pair = [Sequence(100, 1, prefix=(("system", 80),)) for _ in range(2)]
    times, _ = played(pair, max_num_seqs=1, max_num_batched_tokens=10, prefix_caching=caching)
    assert times[1][0] == first_s


def hits_one_after_another(*sequences, kv_tokens=1000):
    played(sequences, profile=dataclasses.replace(TEXTBOOK, kv_tokens=kv_tokens), max_num_seqs=1)
    return [each.cached_tokens for each in sequences]


def test_a_later_turn_hits_the_whole_blocks_of_what_it_keeps_of_the_prompt_and_the_reply():
    first = Sequence(50, 47, (("first", 97),))
    keeps_part, keeps_all = (Sequence(120, 1, (("first", kept), (kept, 121 - kept))) for kept in (70, 97))
    assert hits_one_after_another(first, keeps_part, keeps_all) == [0, 64, 96]


@pytest.mark.parametrize(("other_output", "hits"), [(10, 96), (126, 64), (190, 0)])
def test_anothers_decoding_evicts_a_cached_text_from_its_tail(other_output, hits):
    first, later = Sequence(100, 1, (("first", 100),)), Sequence(101, 1, (("first", 100),))
    assert hits_one_after_another(first, Sequence(10, other_output), later, kv_tokens=201)[2] == hits


def test_a_start_that_is_used_again_does_not_keep_the_rest_of_its_text_from_eviction():
    whole, other, start = Sequence(97, 1, (("a", 96),)), Sequence(49, 1, (("b", 48),)), Sequence(17, 1, (("a", 16),))
    again = [Sequence(49, 1, other.prefix), Sequence(97, 1, whole.prefix)]
    assert hits_one_after_another(whole, other, start, Sequence(136, 1), *again, kv_tokens=201) == [0, 0, 16, 0, 48, 16]


def test_blocks_that_came_together_are_one_stretch():
    stretches = Stretches()
    ((first, length),) = stretches.of(range(10_000), 16)
    (same, shared), (other, own) = stretches.of([*range(700), -5, -6], 16)
    assert (length, same, shared, own) == (160_000, first, 11_200, 32)
    assert other != first


def test_the_text_that_was_used_longest_ago_is_evicted_first():
    sequences = [Sequence(81, 1, ((key, 80),)) for key in "abacab"]
    assert hits_one_after_another(*sequences, kv_tokens=201) == [0, 0, 80, 0, 80, 32]


@given(st.lists(st.tuples(st.integers(0, 2), st.integers(1, 60), st.integers(1, 40), st.integers(1, 99)), max_size=12))
def test_sharing_leaves_the_memory_as_it_was(texts):
    sequences = [Sequence(kept + new, out, ((key, kept), ((key, kept), new + out))) for key, kept, new, out in texts]
    _, scheduler = played(sequences, profile=dataclasses.replace(TEXTBOOK, kv_tokens=201), max_num_seqs=4)
    assert scheduler._kv_capacity == 201
    assert not scheduler._prefixes.in_use(tuple((key, 60) for key in range(3)))


def test_speculation_trades_fewer_steps_for_dearer_ones():
    def last_s(draft_token_s):
        profile = dataclasses.replace(TEXTBOOK, draft_token_s=draft_token_s)
        return played([Sequence(10, 100)], profile=profile, spec_width=4)[0][0][1]

    assert last_s(0.01) < 100 < last_s(2)


@given(st.lists(st.tuples(st.integers(1, 100), st.integers(1, 100)), min_size=1, max_size=12), st.integers(0, 3))
def test_jumping_over_steps_changes_no_time(lengths, width):
    profile = dataclasses.replace(TEXTBOOK, sequence_s=0.1, prefill_token_s=0.01, cached_token_s=0.003, kv_tokens=301)
    settings = {"profile": profile, "max_num_seqs": 5, "max_num_batched_tokens": 64, "spec_width": width}
    stepped, jumped = (played([Sequence(*each) for each in lengths], within_s=s, **settings)[0] for s in (0, math.inf))
    assert sum(stepped, ()) == pytest.approx(sum(jumped, ()))


def test_an_aborted_request_frees_its_place():
    scheduler, first, second = Scheduler(TEXTBOOK, EngineSettings(max_num_seqs=1)), Sequence(5, 50), Sequence(5, 1)
    scheduler.add(first)
    scheduler.add(second)
    scheduler.advance()
    scheduler.abort(first)
    assert (scheduler.advance().finished, scheduler.kv_usage) == ([second], 0)


@pytest.mark.parametrize(("before", "after"), [(0, 4), (4, 0), (4, 2)])
def test_a_new_width_changes_the_pace_of_sequences_that_are_already_decoding(before, after):
    sure = dataclasses.replace(TEXTBOOK, acceptance=2)  # Capped at 0.99 for every sequence.
    scheduler, sequence = Scheduler(sure, EngineSettings(spec_width=before)), Sequence(10, 150)
    scheduler.add(sequence)
    for _ in range(11):
        scheduler.advance()
    left = 150 - scheduler.generated(sequence)

    scheduler.retune(EngineSettings(spec_width=after))

    assert scheduler.kv_usage * 1000 == pytest.approx(160 - left)
    assert scheduler.fast_forward() == (math.ceil(left / sum(0.99**n for n in range(after + 1))), [sequence])


def test_a_lower_batch_size_lets_the_running_finish_and_holds_back_the_waiting():
    scheduler = Scheduler(TEXTBOOK, EngineSettings())
    for tokens in (3, 5):
        scheduler.add(Sequence(10, tokens))
    scheduler.advance()
    scheduler.retune(EngineSettings(max_num_seqs=1))
    scheduler.add(Sequence(10, 1))

    assert [len(scheduler.advance().admitted) for _ in range(5)] == [0, 0, 0, 0, 1]
