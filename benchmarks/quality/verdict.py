"""Judges a candidate's answers against the reference's."""

import math
from collections.abc import Callable
from functools import partial
from statistics import fmean
from typing import Any, NamedTuple

from benchmarks.endpoint import Endpoint
from benchmarks.errors import BadInput
from benchmarks.http_client import optional_json, unless_stopped
from benchmarks.quality.answers import Answer, Answers, today
from benchmarks.quality.divergence import divergence, mean_and_interval
from benchmarks.quality.logprobs import Asker, Distribution, NoEvidence, Reply, Token
from benchmarks.quality.questions import recall_question
from benchmarks.quality.tokenisers import REMEDY, sample_tokens
from benchmarks.server_info import ServerInfo
from benchmarks.workloads.data import Prompt

SAME, DIFFERS, INCONCLUSIVE = "same", "differs", "inconclusive"
DEFAULT_TOLERANCE = 0.008  # Mean KL divergence per token, in nats. See docs/reference/studies.md.
SCOPE = "This is agreement with the reference on these texts, and no benchmark of skill."

_RECALL_TOLERANCES = 2  # Its few tokens give a wider interval.
_FAR_APART_NATS = 1.0
_FAR_APART_TEXTS = 3  # Rounding alone can send one token to another expert.
_UNLIKELY_CHOICE_NATS = 5.0
_FEWEST_TEXTS = {"replies": 12, "recall": 4}
_FEWEST_TOKENS = {"replies": 200, "recall": 16}
_ANOTHER_DAY = (
    "The reference answered on another day, and the chat template now writes other text, as one with the date does. "
    "Compare them again within one day."
)
_EXAMPLES = 3
_EXAMPLE_CHARS = 240


class _Comparison(NamedTuple):
    """Of one text: the reference's reply, and the candidate's distributions along it, as far as they are known."""

    answer: Answer
    reply: Reply  # The candidate's own.
    distributions: list[Distribution]
    divergences: list[float]

    @property
    def is_far_apart(self) -> bool:
        """At one token. That includes choosing what both find unlikely, as a faulty drafter would."""
        for ours, theirs in zip(self.answer.steps, self.reply.steps, strict=False):
            if ours.token != theirs.token:
                logprobs, (_, lowest) = dict(ours.distribution), ours.distribution[-1]
                if logprobs.get(ours.token, lowest) - logprobs.get(theirs.token, lowest) > _UNLIKELY_CHOICE_NATS:
                    return True
                break
        return max(self.divergences) > _FAR_APART_NATS


def judge_answers(
    reference: Answers,
    endpoint: Endpoint,
    server: ServerInfo,
    should_stop: Callable[[], bool],
    *,
    tolerance: float = DEFAULT_TOLERANCE,
) -> dict[str, Any]:
    """Raises BadInput if the tokenisers differ, and Stopped."""
    by_id = any(isinstance(each.steps[0].token, int) for each in reference.replies)
    with Asker(endpoint, server, by_id=by_id) as asker:
        return unless_stopped(lambda: _judge(reference, asker, server, tolerance), should_stop)


def without_text(quality: dict[str, Any]) -> dict[str, Any]:
    """For what is published: the rest holds no prompt, and nothing that a server wrote."""
    return quality | {"examples": [], "complaint": ""}


def _judge(reference: Answers, asker: Asker, server: ServerInfo, tolerance: float) -> dict[str, Any]:
    if reference.tokeniser and sample_tokens(asker.client, server.model)[0] not in ([], reference.tokeniser):
        raise BadInput(f"This server and the reference have different tokenisers. {REMEDY}")
    try:
        _, greeting = asker.find_dialect(reference.api) if reference.replies else ("", [])
        compared, failures = _compare_all(reference, asker)
    except NoEvidence as refusal:
        greeting, compared, failures = [], [], [refusal]
    recalls = [each for each in compared if isinstance(each.answer.question, int)]
    replies = [each for each in compared if not isinstance(each.answer.question, int)]
    parts = {"replies": _figures(replies, tolerance), "recall": _figures(recalls, _RECALL_TOLERANCES * tolerance)}
    if parts["recall"]:
        parts["recall"] |= _recalled(reference, recalls)
    failure = failures[0] if failures else None
    far_apart = sum(each.is_far_apart for each in compared)
    verdict, summary = _verdict(parts, far_apart, failure, reference.problem)
    if verdict == DIFFERS and greeting != reference.greeting and reference.day not in ("", today()):
        verdict, summary = INCONCLUSIVE, _ANOTHER_DAY
    elif any(each.answer.prompt_tokens != each.reply.prompt_tokens for each in replies):
        summary += " It counts the same prompts differently, as with another chat template."
    simulated = reference.simulated or server.is_simulated
    worst = sorted(compared, key=lambda each: (each.is_far_apart, max(each.divergences)), reverse=True)
    return {
        "verdict": verdict,
        "summary": summary + " The answers are simulated." * simulated,
        "scope": SCOPE,
        "source": "simulated" if simulated else "measured",
        "tolerance": tolerance,
        **parts,
        "far_apart_texts": far_apart,
        "complaint": (failure or reference).complaint if verdict == INCONCLUSIVE else "",
        "examples": [_example(reference, each, asker, server.model) for each in worst[:_EXAMPLES]],
    }


def _compare_all(reference: Answers, asker: Asker) -> tuple[list[_Comparison], list[NoEvidence]]:
    compared, failures = [], []
    for answers in filter(None, (reference.replies, reference.recalls[:1], reference.recalls[1:])):
        longest = max(each.prompt_tokens for each in answers)
        found, failed = asker.each(partial(_compare, reference, asker), answers, tokens=longest)
        compared += found
        failures += failed
    return compared, failures


def _compare(reference: Answers, asker: Asker, answer: Answer) -> _Comparison:
    """Two greedy replies are the same text until they part. From there on, the candidate is given the reference's."""
    question, tokens = reference.body_of(answer.question), [step.token for step in answer.steps]
    own = asker.generate(question, len(tokens))
    if type(own.steps[0].token) is not type(tokens[0]):
        raise NoEvidence("it names tokens by their text, and the reference by their ids")
    found = _until_parted(own, tokens)
    # Ids need the completions API, and cannot carry an image.
    takes_ids = reference.recall_api == "completions" and not Prompt(messages=question.get("messages", [])).has_media
    while takes_ids and own.prompt_ids and (rest := tokens[len(found) :]):
        prompt = [*own.prompt_ids, *tokens[: len(found)]]
        scored = [] if isinstance(answer.question, int) else asker.score(prompt, rest)  # Recall is for decode steps.
        found += scored or _until_parted(asker.generate({"prompt": prompt}, len(rest)), rest)
    divergences = [divergence(step.distribution, each) for step, each in zip(answer.steps, found, strict=False)]
    return _Comparison(answer, own, found, divergences)


def _until_parted(reply: Reply, tokens: list[Token]) -> list[Distribution]:
    pairs = list(zip(reply.steps, tokens, strict=False))
    count = next((at for at, (step, token) in enumerate(pairs, 1) if step.token != token), len(pairs))
    return [step.distribution for step in reply.steps[:count]]


def _figures(texts: list[_Comparison], tolerance: float) -> dict[str, Any] | None:
    if len(texts) < 2:
        return None
    mean, interval = mean_and_interval([each.divergences for each in texts])
    agreements = [
        step.distribution[0][0] == theirs[0][0]
        for each in texts
        for step, theirs in zip(each.answer.steps, each.distributions, strict=False)
    ]
    counts = {"texts": len(texts), "own_texts": sum(each.answer.is_own for each in texts), "tokens": len(agreements)}
    return {"kl": mean, "kl_interval": interval, "tolerance": tolerance, "same_top": fmean(agreements)} | counts


def _recalled(reference: Answers, recalls: list[_Comparison]) -> dict[str, int]:
    numbers = [each.answer.question for each in recalls if isinstance(each.answer.question, int)]
    codes = [recall_question(reference.recall_words, number, reference.recall_api)[1] for number in numbers]
    return {
        "prompt_tokens": max(each.answer.prompt_tokens for each in recalls),
        "by_reference": sum(code in each.answer.text for code, each in zip(codes, recalls, strict=True)),
        "by_candidate": sum(code in each.reply.text for code, each in zip(codes, recalls, strict=True)),
    }


def _verdict(parts: dict[str, Any], far_apart: int, failure: NoEvidence | None, problem: str) -> tuple[str, str]:
    """A fault that was seen counts even if other evidence is missing."""
    measured = {name: part for name, part in parts.items() if part}
    for name, part in measured.items():
        if part["kl_interval"][0] > part["tolerance"]:
            return DIFFERS, f"Its answers differ from the reference's: {_describe(name, part)}."
    if far_apart >= _FAR_APART_TEXTS:
        return DIFFERS, f"Its answers differ from the reference's: in {far_apart} texts, some token is far apart."
    if failure:
        return INCONCLUSIVE, f"The server offers too little to compare its answers: {failure}."
    for name, part in parts.items():
        if not part or part["texts"] < _FEWEST_TEXTS[name] or part["tokens"] < _FEWEST_TOKENS[name]:
            why = problem or "its replies are too short, or part from the server's too soon"
            return INCONCLUSIVE, f"The reference offers too little to compare with: {why}."
    for name, part in measured.items():
        if part["kl_interval"][1] > part["tolerance"]:
            return INCONCLUSIVE, f"Its answers are too near the tolerance to tell: {_describe(name, part)}."
    return SAME, f"Its answers match the reference's: {'; '.join(_describe(*each) for each in measured.items())}."


def _describe(name: str, part: dict[str, Any]) -> str:
    prompts = f"on {part['texts']} prompts ({part['own_texts'] or 'none'} of them yours)"
    where = f"in recall from {part['prompt_tokens']:,} tokens" if name == "recall" else prompts
    low, high = part["kl_interval"]
    return f"{where}, KL {part['kl']:.4f} (95% interval {low:.4f} to {high:.4f}, tolerance {part['tolerance']:g})"


def _example(reference: Answers, text: _Comparison, asker: Asker, model: str) -> dict[str, Any]:
    """Both replies, and the token of the reference's at which the two are furthest apart."""
    at, question = text.divergences.index(max(text.divergences)), reference.body_of(text.answer.question)
    step, theirs = text.answer.steps[at], text.distributions[at]
    prompt = question.get("prompt") or Prompt(messages=question["messages"]).text
    ours, other = (math.exp(dict(each).get(step.token, each[-1][1])) for each in (step.distribution, theirs))
    spelt = isinstance(step.token, int) and optional_json(
        asker.client, "/detokenize", {"model": model, "tokens": [step.token]}
    )
    return {
        "prompt": "…" * (len(prompt) > _EXAMPLE_CHARS) + prompt[-_EXAMPLE_CHARS:],
        "reference": text.answer.text[:_EXAMPLE_CHARS],
        "candidate": text.reply.text[:_EXAMPLE_CHARS],
        "position": at + 1,
        "token": str((spelt or {}).get("prompt") or (spelt or {}).get("content") or step.token)[:_EXAMPLE_CHARS],
        "reference_probability": ours,
        "candidate_probability": other,
        "kl": text.divergences[at],
    }
