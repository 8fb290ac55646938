"""Chooses the next engine setting: a line search along each knob, taken in the order of their priority."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from benchmarks.engines.knobs import Knobs, Value, engine_part, format_value
from tuner.plan import StudyPlan
from tuner.searches.auto.adviser import Advice
from tuner.searches.auto.hints import Evidence
from tuner.space import Dimension

_LEAST_PRIORITY = 0.05
_LEAST_AGAINST_A_TWIN = 0.2  # A priority.
_LEAST_ADVISED_GAIN = 0.015
_OVERRULED = 0.25  # What is left of a hint's priority once a twin has looked along its knob.
_SLIGHT_MOVE = 0.08  # Of a knob's range.
_ANOTHER_BATCH, _LARGE_BATCH = 3, 64
_FAVOURED_BY_A_BATCH = {"spec_width": -1, "max_num_batched_tokens": 1}
_NO_DIFFERENCE = 0.025
_SAFE_TOGETHER = ("max_num_seqs", "prefix_caching", "gpu_memory_utilization")  # More of these seldom slows anything.


@dataclass(frozen=True, kw_only=True)
class Move:
    origin: Knobs  # With the engine's own values filled in.
    changes: Knobs
    priority: float
    reason: str
    lesson: Knobs = field(default_factory=dict)  # The earlier winner that it follows, with its load.
    load: float | None = None  # Where a twin expects its knee.
    tames_bursts: bool = False

    @property
    def why(self) -> str:
        steps = (
            f"{name} {format_value(self.origin.get(name))} → {format_value(to)}" for name, to in self.changes.items()
        )
        return f"{', '.join(steps)}, because {self.reason}."


@dataclass(frozen=True, kw_only=True)
class Tried:
    move: Move
    gain: float | None  # As a share of the score before; None if the server failed.
    won: bool


class MovePlanner:
    def __init__(self, plan: StudyPlan) -> None:
        self._plan = plan
        self.history: list[Tried] = []

    def next_move(
        self, setting: Knobs, evidence: Evidence, seen: list[Knobs], advice: Advice | None, *, only_advised: bool
    ) -> Move | None:
        self._here = {
            each.name: value for each in self._plan.engine_space if (value := evidence.value_of(each.name)) is not None
        }
        moves = [] if only_advised else [self._repaired(move, setting) for move in self._candidates(evidence)]
        moves = [move for move in moves if move.priority >= _LEAST_PRIORITY]
        if advice:
            moves = [*self._advised(advice, may_add_drafts=not only_advised), *_overruled(moves, advice)]
        moves = [move for move in moves if self._is_new(setting, move, seen)]
        best = max(moves, key=lambda move: move.priority, default=None)
        return best and self._bundled(best, moves, setting, seen)

    def _advised(self, advice: Advice, *, may_add_drafts: bool) -> Iterator[Move]:
        """A twin tells the knobs' effects apart, so a first try of speculation can share its restart."""
        if advice.gain < _LEAST_ADVISED_GAIN:
            return
        changes, reason = advice.changes, f"a twin that reproduces the trials gains {advice.gain:.0%} that way"
        widths = next((each for each in self._plan.engine_space if each.name == "spec_width"), None)
        has_drafted = self._here.get("spec_width") or any("spec_width" in each.move.changes for each in self.history)
        if may_add_drafts and widths and not has_drafted:
            changes, reason = changes | {"spec_width": widths.nearest(2)}, f"{reason}, and speculation is untried"
        is_large = advice.gain > 0.25 or changes != advice.changes
        caution = 1 if "concurrency" in self._plan.start else 0.82 if is_large else 0.97  # Overload teaches little.
        yield replace(self._move(changes, min(0.5 + 2 * advice.gain, 0.99), reason), load=caution * advice.load)

    def _candidates(self, evidence: Evidence) -> Iterator[Move]:
        for winner in self._plan.lessons.winners[:1]:
            allowed = {
                each.name: winner[each.name] for each in self._plan.engine_space if winner.get(each.name, "") in each
            }
            if not self.history:
                yield replace(self._move(allowed, math.inf, "an earlier study found it best"), lesson=winner)
        for dimension in self._plan.engine_space:
            here = self._here.get(dimension.name)
            if dimension.is_ordered and here is not None and not isinstance(here, str):
                yield from filter(None, (self._along(dimension, float(here), way, evidence) for way in (1, -1)))
            else:
                hint, tried = evidence.hint(dimension.name, 1), self._tried_values(dimension.name)
                for value in dimension.choices or (dimension.at(0.25), dimension.at(0.75)):
                    if value not in tried:
                        yield self._move({dimension.name: value}, hint.priority * 0.8 ** len(tried), hint.reason)

    def _along(self, dimension: Dimension, here: float, way: int, evidence: Evidence) -> Move | None:
        name, hint = dimension.name, evidence.hint(dimension.name, way)
        tried = self._tried_values(name)
        ahead = sorted(
            (value for value in tried if way * (float(value) - here) > 0), key=lambda value: way * float(value)
        )
        behind = sorted(
            (value for value in tried if way * (float(value) - here) < 0), key=lambda value: -way * float(value)
        )
        if hint.tames_bursts and hint.aim and not (ahead and hint.aim <= float(ahead[0])):
            return replace(
                self._move({name: dimension.nearest(hint.aim)}, hint.priority, hint.reason), tames_bursts=True
            )
        if ahead and not (evidence.has_died and tried[ahead[0]] is None):  # With no sound setting yet, go on past it.
            return self._between(dimension, here, float(ahead[0]), tried[ahead[0]], hint.priority)
        priority, reason = hint.priority, hint.reason
        if behind and (loss := tried[behind[0]]) is not None:
            if abs(loss) < _NO_DIFFERENCE:
                priority *= 0.3
            elif priority < (momentum := min(0.2 + abs(loss), 0.5)) and name != "max_num_seqs":
                priority, reason = momentum, f"{format_value(behind[0])}, on the other side, seemed worse"
        aim = way * 1e18 if hint.aim is None or ahead else hint.aim
        if evidence.remedy and hint.aim and ahead:  # A step of the same size again, once the other remedies had a turn.
            factor, here = hint.aim / here, float(ahead[-1])
            aim, priority = factor * here, priority * 0.75 ** len(ahead)
        if name == "max_num_seqs" and way > 0 and (loads := self._plan.load_dimension) and loads.name == "concurrency":
            aim = min(aim, loads.highest)  # A batch that the users cannot fill only risks memory.
        value = dimension.nearest(aim)
        if way * (float(value) - here) <= 0 and way * (aim - here) > 0:
            value = dimension.beside(here, way)
        if way * (float(value) - here) <= 0:
            return None
        is_slight = abs(dimension.position(float(value)) - dimension.position(here)) < _SLIGHT_MOVE
        return self._move({name: value}, priority * (0.2 if is_slight and not evidence.remedy else 1), reason)

    def _between(
        self, dimension: Dimension, here: float, there: float, loss: float | None, priority: float
    ) -> Move | None:
        gap = abs(dimension.position(there) - dimension.position(here))
        # A restart that fails teaches little, so each failure makes the next step towards it shorter.
        failures = list(self._tried_values(dimension.name).values()).count(None)
        share = 0.5 if loss is not None else 0.6**failures
        value = dimension.towards(here, there, share)
        if not min(here, there) < float(value) < max(here, there) or gap < 1.5 * _SLIGHT_MOVE:
            return None
        if loss is None:
            return self._move(
                {dimension.name: value},
                priority * min(0.4 + 1.5 * gap, 0.9) * 0.9 ** (failures - 1),
                f"the server failed at {there:g}",
            )
        # The top of a hill can lie between two values, however alike they did.
        hilly = 0.1 if dimension.name in _SAFE_TOGETHER else 0.8 if dimension.name == "spec_width" else 0.45
        return self._move(
            {dimension.name: value},
            gap * (hilly + priority / 3) / (1 + 3 * abs(loss)),
            f"the best may lie between {here:g} and {there:g}",
        )

    def _tried_values(self, name: str) -> dict[Value, float | None]:
        """The values that lost or were left behind, each with its score against the one kept; None for a failure."""
        values: dict[Value, float | None] = {}
        for tried in self.history:
            changes, origin = tried.move.changes, tried.move.origin
            if name in changes and tried.won and name in origin:
                value, loss = origin[name], None if tried.gain is None else -tried.gain
            elif name in changes and not tried.won and (len(changes) == 1 or _is_to_blame(name, tried)):
                value, loss = changes[name], tried.gain
            else:
                continue
            if value != self._here.get(name) and (
                loss is None or not self._deserves_another_try(name, value, tried.move)
            ):
                values[value] = loss
        return values

    def _deserves_another_try(self, name: str, value: Value, lost_in: Move) -> bool:
        """A larger batch favours fewer drafts and more tokens a step. A loss beside other changes may be theirs."""
        if name not in _FAVOURED_BY_A_BATCH or name not in self._here:
            return False
        then, now = (float(each.get("max_num_seqs", 1)) for each in (lost_in.origin, self._here))
        is_outdated = len(lost_in.changes) > 1 or (then < _LARGE_BATCH and now >= _ANOTHER_BATCH * then)
        return is_outdated and _FAVOURED_BY_A_BATCH[name] * (float(value) - float(self._here[name])) > 0

    def _bundled(self, best: Move, moves: list[Move], setting: Knobs, seen: list[Knobs]) -> Move:
        """Sure things share a restart, unless that has gone wrong before."""
        sure = [
            move
            for move in moves
            if move.priority >= 0.7 and not move.load and move.changes.keys() <= set(_SAFE_TOGETHER)
        ]
        if (
            best not in sure
            or len(sure) < 2
            or any(len(each.move.changes) > 1 and not each.won for each in self.history)
        ):
            return best
        changes = {name: value for move in sure for name, value in move.changes.items()}
        bundle = self._move(changes, best.priority, ", and ".join(move.reason for move in sure))
        return bundle if self._is_new(setting, bundle, seen) else best

    def _repaired(self, move: Move, setting: Knobs) -> Move:
        """vLLM wants a token budget of at least one token a sequence."""
        knobs = self._plan.own_knobs | setting | move.changes
        if not self._plan.refusal(knobs):
            return move
        dimensions = {dimension.name: dimension for dimension in self._plan.engine_space}
        sequences, tokens = float(knobs["max_num_seqs"]), float(knobs["max_num_batched_tokens"])
        repair: Knobs = {}
        if "max_num_seqs" in move.changes and "max_num_batched_tokens" in dimensions:
            repair["max_num_batched_tokens"] = tokens = dimensions["max_num_batched_tokens"].at_most(4 * sequences)
        if sequences > tokens and "max_num_seqs" in dimensions:
            repair["max_num_seqs"] = dimensions["max_num_seqs"].at_most(tokens)
        return self._move(move.changes | repair, move.priority, move.reason)

    def _is_new(self, setting: Knobs, move: Move, seen: list[Knobs]) -> bool:
        knobs = setting | move.changes
        failed_before = [engine_part(each) for each in self._plan.lessons.failures]
        return bool(move.changes) and knobs not in seen and knobs not in failed_before and not self._plan.refusal(knobs)

    def _move(self, changes: Knobs, priority: float, reason: str) -> Move:
        real = {name: value for name, value in changes.items() if value != self._here.get(name)}
        return Move(origin=self._here, changes=real, priority=priority, reason=reason)


def _overruled(moves: list[Move], advice: Advice) -> Iterator[Move]:
    """Along the knobs that a twin has searched, a hint comes later; a weak one not at all, if the twin fits closely."""
    for move in moves:
        if not move.changes.keys() <= advice.foreseen:
            yield move
        elif move.priority >= _LEAST_AGAINST_A_TWIN or not advice.is_close:
            yield replace(move, priority=move.priority * _OVERRULED)


def _is_to_blame(name: str, tried: Tried) -> bool:
    """For a failure, a batch that grew. For a loss, its first drafts, which were all that a twin had not foreseen."""
    before = tried.move.origin.get(name)
    if tried.gain is None:
        return name == "max_num_seqs" and float(tried.move.changes[name]) > float(before or math.inf)
    return name == "spec_width" and not before
