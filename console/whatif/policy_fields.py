"""A form field for each policy setting. Blank is always the default."""

from functools import partial

from django import forms
from msgspec import inspect

from console.core.forms import ParsedField
from console.whatif.policies import TYPES
from tuner.policies.settings import Policies, format_setting, parse_policy

# Fields are labelled by the names that messages, scenario files and --policy use.
HELP = {
    "Policies: routing and admission": {
        "router": "How a request's replica is chosen.",
        "limit": "Requests in flight over all replicas. The rest queue.",
        "rate_limit_rps": "Requests above this rate are refused.",
        "max_queue_s": "A request that would queue for longer is shed.",
        "adaptive_limit": "The limit follows the SLO.",
        "spill": "To the fallback pool, when the main one is full or its breakers are open.",
    },
    "Policies: queueing": {
        "queue": "Who goes next when the limit has a free place.",
        "priorities": "By a trace's cohorts, as in chat:0,batch:1. Lower goes first.",
        "overtake_s": "Shortest-first never overtakes a request that came this much earlier.",
        "deadline_s": "A request with no first token by then is dropped.",
    },
    "Policies: hedging, retries and degrading": {
        "hedge": "A slow request is also sent to a second replica.",
        "hedge_after_s": "Blank follows recent first tokens.",
        "hedge_budget": "Hedges for each request, at most.",
        "retries": "For a request whose attempt failed.",
        "retry_after_s": "An attempt with no first token by then has failed.",
        "retry_backoff_s": "The wait before the first retry.",
        "retry_budget": "Retries for each request, at most.",
        "breaker_failures": "Failures in a row that take a replica out.",
        "breaker_open_s": "How long it stays out.",
        "degrade_above": "Requests in flight or queued, from which on new ones are degraded.",
        "degrade_to_tokens": "Their longest reply. Blank sends them to the fallback pool.",
    },
    "Policies: lengths and bins": {
        "lengths": "What bins and shortest-first go by. No real server knows the true length.",
        "prediction_error": "The spread of a predictor's log error. Blank predicts from the prompt.",
        "bins": "Of equal mass, by output length.",
        "adaptive_bins": "The number of bins follows the load.",
        "reserve_replicas": "Each bin has its own replicas.",
        "adaptive_batch": "Each bin's static batch size follows the SLO.",
        "batch_wait_s": "How long an idle replica waits for a static batch to fill.",
        "straggler_factor": "A static batch is cut at this many times its expected length.",
    },
}


def policy_fields() -> dict[str, forms.Field]:
    return {
        name: ParsedField(partial(parse_policy, name), required=False, label=name, help_text=text, widget=_widget(name))
        for section in HELP.values()
        for name, text in section.items()
    }


def _widget(name: str) -> forms.Widget:
    kind, default = TYPES[name], getattr(Policies(), name)
    if isinstance(kind, inspect.LiteralType | inspect.BoolType):
        values = kind.values if isinstance(kind, inspect.LiteralType) else (False, True)
        others = [(format_setting(value), format_setting(value)) for value in values if value != default]
        return forms.Select(choices=[("", format_setting(default)), *others])
    return forms.TextInput({"placeholder": "none" if default in (None, {}) else format_setting(default)})
