"""The values among which a twin may choose. It knows nothing of crashes, and errs more the further it looks."""

from benchmarks.engines.knobs import Knobs, Value
from tuner.searches.auto.setting import Setting
from tuner.space import Dimension, Space

_LEAP = 4  # Times the highest value that has served...
_ALWAYS_IN_REACH = {"max_num_seqs": 64, "spec_width": 4, "max_num_batched_tokens": 4096}  # ...or up to these.
_WIDTHS = (0, 1, 2, 3, 4, 6, 8)
_PLACES = tuple(base << shift for shift in range(11) for base in (2, 3))
_TOKEN_BUDGETS = tuple(1 << shift for shift in range(7, 17))


def values_in_reach(space: Space, here: Knobs, settings: list[Setting], *, may_leap: bool) -> dict[str, list[Value]]:
    """For each knob that a twin models, in rising order. `here` has the engine's own values filled in."""
    values: dict[str, list[Value]] = {}
    for dimension in space:
        if (name := dimension.name) in _ALWAYS_IN_REACH:
            now, top = float(here[name]), _top(dimension, float(here[name]), settings, may_leap)
            if name == "spec_width":
                wanted = list(_WIDTHS)
            elif name == "max_num_seqs":
                wanted = [each for each in _PLACES if each >= min(now, top / 2) / 4]
            else:
                wanted = [each for each in _TOKEN_BUDGETS if each >= now / 4]
            values[name] = sorted({dimension.at_most(min(each, top)) for each in (*wanted, top)})
    return values


def _top(dimension: Dimension, now: float, settings: list[Setting], may_leap: bool) -> float:
    tried = [(float(each.knobs.get(dimension.name, now)), each) for each in settings]
    served = max([now, *(value for value, each in tried if each.served and not each.failed)])
    top = max(_LEAP * served, _ALWAYS_IN_REACH[dimension.name]) if may_leap else served
    if failed := [value for value, each in tried if each.failed and value > served]:
        return min(top, float(dimension.towards(served, min(failed), 0.6 ** len(failed))))
    return top
