import argparse
import re
import shlex

import pytest

from console.cli.parsers import function_named, parser
from console.cli.remote.offers import OFFERS


def commands(under, words=()):
    groups = [each for each in under._actions if isinstance(each, argparse._SubParsersAction)]
    if not groups:
        yield pytest.param(words, under, id=" ".join(words))
    for group in groups:
        for name, child in group.choices.items():
            yield from commands(child, (*words, name))


@pytest.fixture
def queued():
    """These need no database."""


@pytest.mark.parametrize(("words", "command"), list(commands(parser())))
def test_every_command_s_help_has_examples_that_it_accepts(words, command):
    lines = re.findall(r"^[^#\n]*?\btailtuner (.*)", (command.epilog or "").replace("\\\n", " "), re.MULTILINE)
    examples = [shlex.split(re.split(r" [<>|] |\)$", line)[0]) for line in lines]
    assert any(tuple(example[: len(words)]) == words for example in examples)
    for example in examples:
        handler = parser().parse_args(example).handler
        assert callable(function_named((handler in OFFERS and OFFERS[handler].start) or handler))
        if example[:2] == ["schedule", "add"]:
            parser().parse_args(example[example.index("--") + 1 :])
    assert command.format_help()
