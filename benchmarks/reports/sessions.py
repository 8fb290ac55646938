"""Sessions, and the prefix cache that their turns should hit."""

from typing import Any

import numpy as np

from benchmarks.record_layout import NOT_KNOWN
from benchmarks.records import Records
from benchmarks.reports.conditions import Window
from benchmarks.stats.quantiles import percentiles

_FIRST_TURNS = np.array([*range(1, 9), *(2 ** np.arange(3, 17) + 1)])  # Later turns share rows: 9 to 16, 17 to 32.


def summarise_sessions(window: Window) -> dict[str, Any] | None:
    """It counts the sessions that began in the window. The others' turns count as requests, and in TTFT by turn."""
    if not (due := window.due)["session"].any():
        return None
    sessions, turns, ttft_ms = due["session"], due["turn"], due.latency_s("ttft") * 1000
    ours = np.isin(sessions, sessions[turns == 1])
    bands, by_turn = np.searchsorted(_FIRST_TURNS, turns, "right") * ~np.isnan(ttft_ms), []
    for band in np.unique(bands[bands > 0]):
        rows = np.flatnonzero(bands == band)
        p50, p99 = percentiles(ttft_ms[rows], [50, 99]).tolist()
        span = {"turn": int(turns[rows].min()), "last_turn": int(turns[rows].max()), "count": len(rows)}
        by_turn.append(span | {"p50_ms": p50, "p99_ms": p99, "prompt_tokens": float(due["prompt_tokens"][rows].mean())})
    return {
        "started": (started := int((turns == 1).sum())),
        "started_rps": started / window.span_s if window.span_s else None,
        "completed": int((ours & due.ok & (turns == due["turns"])).sum()),
        "failed": len(np.unique(sessions[ours & due.failed])),
        "ttft_by_turn": by_turn,
    }


def share_of_turns_reached(records: Records, window: Window) -> float:
    """The share of their turns that sessions reach in the time that the run had had by the middle of its window."""
    sessions, due_s, age_s = records["session"], records["due_s"], (window.start_s + window.end_s) / 2
    watched = (records["turn"] == 1) & (due_s <= window.end_s - age_s) & ~np.isin(sessions, sessions[records.failed])
    if not (planned := records["turns"][watched].sum()):
        return 1.0
    order = np.argsort(sessions[watched])
    ours = np.isin(sessions, sessions[watched])
    began_s = due_s[watched][order][np.searchsorted(sessions[watched][order], sessions[ours])]
    return float((due_s[ours] - began_s <= age_s).sum() / planned)


def summarise_prefix_cache(due: Records, metrics: dict[str, Any] | None, block: int | None) -> dict[str, Any] | None:
    """Each is a share of the successes' prompt tokens; but the server's metrics cover all its traffic."""
    prompts, reusable, cached = (due[f"{name}_tokens"][due.ok] for name in ("prompt", "reusable", "cached"))

    def share(tokens: np.ndarray) -> float | None:
        # Some servers leave out a count of 0, so the counts that did come would flatter the rate.
        is_known = prompts.any() and (tokens > NOT_KNOWN).all()
        return float(np.minimum(tokens, prompts).sum() / prompts.sum()) if is_known else None

    hit_rate, source = share(cached), "usage"
    if hit_rate is None:
        hit_rate, source = (metrics or {}).get("prefix_hit_rate"), "server_metrics"
    # Of the user's own prompts, only what a turn keeps of earlier ones is known.
    least_share = share(np.maximum(reusable, 0)) or None
    if (reusable_share := share(reusable)) is None and hit_rate is None and not least_share:
        return None
    reachable = np.minimum(reusable, prompts - 1)  # A prompt's last token is always computed. Only whole blocks hit.
    return {
        "reusable_share": reusable_share,
        "least_reusable_share": least_share,
        "hit_rate": hit_rate,
        "hit_rate_source": None if hit_rate is None else source,
        "block_tokens": block,
        "reachable_share": share(reachable // block * block) if block and reusable_share else None,
    }
