"""Settings worth a try: what a twin advises, and where it cannot, a line search along each knob by the hints."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from benchmarks.engines.knobs import Knobs, Value
from benchmarks.engines.parallelism import PARALLEL_KNOBS
from tuner.searches.auto.hints import Evidence
from tuner.searches.auto.standing import WORTH_A_CHANGE, Standing, in_tiles
from tuner.space import Dimension
from tuner.steps.twin import MODELLED

_NEED_MEMORY = ("max_num_seqs", "max_num_batched_tokens", "spec_width")  # The likeliest cause of a failure first.
_SLIGHT_MOVE = 0.08  # Of a knob's range.
_NO_DIFFERENCE = 0.025
PROMISING, _LEAST_PRIORITY = 0.4, 0.05
_OVERRULED = 0.2  # What is left of a hint's priority once a twin has looked along its knob.
_WORTH_STARTING_OVER = 1.03
_LIVE_SETTINGS = 6  # So many are tried where that takes no restart, since a twin may be wrong.
_BEFORE_A_RESTART = 4
_NEIGHBOURS = (0.5, 1.5, 0.25, 2, 0.75, 1.25, 0.125, 0.0625, 3, 4)
_TELLING_BUDGET = 1024  # Larger ones seldom split a prompt, and so show a twin nothing new.
_SAFE_TOGETHER = ("max_num_seqs", "prefix_caching", "gpu_memory_utilization")  # More of these seldom slows anything.


class Move(NamedTuple):
    priority: float
    changes: Knobs
    reason: str
    load: float = 0.0  # Where its knee is known to be.


def moves(standing: Standing, *, may_restart: bool, asks_twin: bool) -> Iterator[Move]:
    """Each changes the leader's knobs."""
    plan, leader, live = standing.plan, standing.leader.knobs, standing.search.live_limits
    for winner in plan.lessons.winners[: len(standing.settings) == 1]:
        allowed = {each.name: winner[each.name] for each in plan.engine_space if winner.get(each.name, "") in each}
        load = winner.get(plan.load_dimension.name, 0) if plan.load_dimension else 0
        yield Move(math.inf, allowed, "an earlier study found it best", float(load))
    sure = []
    for move in (each for each in _hinted(standing) if each.priority >= _LEAST_PRIORITY):
        if not (move.changes.keys() <= set(MODELLED) and standing.forecast_of(leader | move.changes)):
            sure += [move] * (move.priority >= 0.7 and move.changes.keys() <= set(_SAFE_TOGETHER))
            yield move
        elif float(move.changes.get("max_num_seqs", 0)) > live.get("max_num_seqs", (0, math.inf))[1]:
            yield move  # A twin that has seen only a small batch cannot rule out a larger one.
        elif move.priority >= PROMISING and not live:
            yield move._replace(priority=_OVERRULED * move.priority)
    if len(sure) > 1 and not any(each.failed for each in standing.settings):  # Sure things share a restart.
        changes = {name: value for move in sure for name, value in move.changes.items()}
        yield Move(1.05, changes, ", and ".join(move.reason for move in sure))
    if asks_twin and standing.forecast_of(leader):
        # A start costs many live probes, so it waits until they have had their turn and have checked the twin.
        yield from _advised(standing, may_restart and (not live or len(standing.settings) >= _BEFORE_A_RESTART))
    tuned, around = [each for each in plan.engine_space if each.name in live], standing.in_force(leader)
    for rank, factor in enumerate(_NEIGHBOURS if len(standing.settings) < _LIVE_SETTINGS else ()):
        for each in tuned:
            if around.get(each.name) and (each.name != "max_num_seqs" or len(tuned) == 1):
                value = factor * float(around[each.name])
                if each.name == "max_num_batched_tokens":
                    value = in_tiles(min(value, factor * max(_TELLING_BUDGET, 2 * each.lowest)))
                changes = {each.name: each.nearest(value)}
                yield Move(_LEAST_PRIORITY / (1 + rank), changes, "a nearby value may do better than predicted")


def _advised(standing: Standing, may_restart: bool) -> Iterator[Move]:
    knobs, lead = standing.advice(may_restart=may_restart, may_extrapolate=True)
    space, advised = {each.name: each for each in standing.plan.engine_space}, standing.in_force(knobs)
    is_worth_it = float(lead) > (_WORTH_STARTING_OVER if standing.leader.in_role("confirmation") else WORTH_A_CHANGE)
    changes = {name: advised[name] for name in space if name in advised and is_worth_it}
    reasons = [f"the search's model predicts a gain of {lead - 1:.0%}"] * is_worth_it
    if changes:
        yield Move(min(0.5 + 2 * (lead - 1), 0.99), changes, reasons[0])
    # A twin tells the knobs' effects apart, so a first look at another width can share the trial.
    width, search = int(advised.get("spec_width", 0)), standing.search
    is_only = all(standing.in_force(each.knobs).get("spec_width", 0) == width for each in standing.settings)
    is_free = "spec_width" in search.live_limits if width else changes and not search.live_limits
    if is_only and is_free and "spec_width" in space:
        other = {"spec_width": space["spec_width"].nearest(width // 2 if width else 2)}
        yield Move(0.995, changes | other, ", and ".join([*reasons, "only one speculation width has been tried"]))


def _hinted(standing: Standing) -> Iterator[Move]:
    leader = standing.leader
    evidence = Evidence(leader.most_telling_trial(), standing.in_force(leader.knobs))
    for dimension in standing.plan.engine_space:
        name, here = dimension.name, evidence.knobs.get(dimension.name)
        tried = _tried_values(standing, evidence, name)
        is_listed = name in PARALLEL_KNOBS and dimension.choices  # Cost need not rise or fall along them.
        if dimension.is_ordered and not is_listed and here is not None and not isinstance(here, str):
            yield from filter(None, (_along(standing, dimension, float(here), way, evidence, tried) for way in (1, -1)))
        else:
            hint = evidence.hint(name, 1)
            for value in dimension.choices or (dimension.at(0.25), dimension.at(0.75)):
                if value not in tried and value != here:
                    yield Move(hint.priority * 0.8 ** len(tried), {name: value}, hint.reason)


def _tried_values(standing: Standing, evidence: Evidence, name: str) -> dict[Value, float | None]:
    """Each with its score against the leader's; None for a failure. A loss beside other changes may be theirs."""
    leader, values = standing.leader, dict[Value, float | None]()
    for setting in standing.settings:
        there = standing.in_force(setting.knobs)
        differing = {each for each in setting.knobs | leader.knobs if there.get(each) != evidence.knobs.get(each)}
        if name not in differing or name not in there:
            continue
        if setting.failed:
            grown = [
                each
                for each in _NEED_MEMORY
                if each in differing and float(there.get(each, 0)) > float(evidence.knobs[each])
            ]
            if len(differing) == 1 or grown[:1] == [name]:
                values[there[name]] = None
        elif len(differing) == 1 or name not in MODELLED:
            values[there[name]] = min(setting.score() / (leader.score() or 1), 1) - 1
    return values


def _along(
    standing: Standing,
    dimension: Dimension,
    here: float,
    way: int,
    evidence: Evidence,
    tried: dict[Value, float | None],
) -> Move | None:
    name, (priority, hinted, reason) = dimension.name, evidence.hint(dimension.name, way)
    ahead, behind = (
        sorted((v for v in tried if side * (float(v) - here) > 0), key=lambda v: abs(float(v) - here))
        for side in (way, -way)
    )
    if ahead and not (evidence.has_died and tried[ahead[0]] is None):  # With no sound setting yet, go on past it.
        return _between(dimension, here, float(ahead[0]), tried, priority)
    if behind and (loss := tried[behind[0]]) is not None:
        if abs(loss) < _NO_DIFFERENCE:
            priority *= 0.3
        elif priority < (momentum := min(0.2 + abs(loss), 0.5)) and name != "max_num_seqs":
            priority, reason = momentum, f"going the other way, to {behind[0]}, seemed worse"
    aim = way * 1e18 if hinted is None or ahead else hinted
    if evidence.remedy and hinted and ahead:  # A step of the same size again, once the other remedies had a turn.
        factor, here = hinted / here, float(ahead[-1])
        aim, priority = factor * here, priority * 0.75 ** len(ahead)
    if name == "max_num_seqs" and way > 0 and (loads := standing.plan.load_dimension) and loads.name == "concurrency":
        aim = min(aim, loads.highest)  # A batch that the users cannot fill only risks memory.
    value = dimension.nearest(aim)
    if way * (float(value) - here) <= 0 < way * (aim - here):
        value = dimension.beside(here, way)
    if way * (float(value) - here) <= 0:
        return None
    is_slight = abs(dimension.position(float(value)) - dimension.position(here)) < _SLIGHT_MOVE
    return Move(priority * (0.2 if is_slight and not evidence.remedy else 1), {name: value}, reason)


def _between(
    dimension: Dimension, here: float, there: float, tried: dict[Value, float | None], priority: float
) -> Move | None:
    gap, loss = math.fabs(dimension.position(there) - dimension.position(here)), tried[there]
    # A restart that fails teaches little, so each failure makes the next step towards it shorter.
    failures = list(tried.values()).count(None)
    value = dimension.towards(here, there, 0.5 if loss is not None else 0.6**failures)
    if not min(here, there) < float(value) < max(here, there) or gap < 1.5 * _SLIGHT_MOVE:
        return None
    if loss is None:
        priority *= min(0.4 + 1.5 * gap, 0.9) * 0.9 ** (failures - 1)
        return Move(priority, {dimension.name: value}, f"the server failed at {there:g}")
    # The top of a hill can lie between two values, however alike they did.
    hilly = 0.1 if dimension.name in _SAFE_TOGETHER else 0.8 if dimension.name == "spec_width" else 0.45
    priority = gap * (hilly + priority / 3) / (1 + 3 * abs(loss))
    return Move(priority, {dimension.name: value}, f"the best value may lie between {here:g} and {there:g}")
