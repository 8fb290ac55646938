import argparse
import re
import shlex
from pathlib import Path

import pytest

from console.cli.parsers import parser
from console.retention.services import all_rules

ROOT = Path(__file__).parent.parent
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
PACKAGES = ("benchmarks", "console", "emulator", "gateway", "tuner")
CODE_BLOCK = re.compile(r"^```.*?^```", re.MULTILINE | re.DOTALL)
COMMAND = re.compile(r"(?:^|[\s(])(?:\.venv/bin/)?tailtuner ([a-z].*?)(?=\s+(?:[<>|#]|&&)\s|$)", re.MULTILINE)

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def prose(page):
    return CODE_BLOCK.sub("", page.read_text())


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def example_commands(page):
    code = "\n".join(CODE_BLOCK.findall(page.read_text())).replace("\\\n", " ")
    code = re.sub(r"^\s*#.*", "", code, flags=re.MULTILINE).replace("STRATEGY", "auto")
    variables = dict(re.findall(r"^\s*([A-Z]+)(?:='|: )(.*?)'?$", code, re.MULTILINE))
    for line in COMMAND.findall(code):
        yield shlex.split(re.sub(r"\$(\w+)", lambda name: variables.get(name[1], "1"), line))


def command_names(under, words=()):
    groups = [each for each in under._actions if isinstance(each, argparse._SubParsersAction)]
    if not groups:
        yield " ".join(words)
    for group in groups:
        for name, child in group.choices.items():
            yield from command_names(child, (*words, name))


@each_page
def test_every_link_leads_to_a_file_and_a_heading(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        linked = page.parent / path if path else page
        assert linked.is_file(), path
        assert not anchor or anchor in anchors(linked), f"{path}#{anchor}"


@each_page
def test_every_source_file_that_is_named_exists(page):
    for path in re.findall(rf"`((?:{'|'.join(PACKAGES)}|tests|scripts)/[\w./-]*)`", prose(page)):
        assert (ROOT / path).exists(), path


def test_every_example_is_a_command_that_is_accepted():
    examples = [words for page in PAGES for words in example_commands(page)]
    assert len(examples) > 50
    for words in examples:
        parser().parse_args(words)
        if words[:2] == ["schedule", "add"]:
            parser().parse_args(words[words.index("--") + 1 :])


def test_the_readme_leads_to_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in ROOT.glob("docs/*.md") if f"(docs/{page.name})" not in readme] == []


def test_every_command_is_listed_once():
    table = (ROOT / "docs/command-line.md").read_text().partition("\n## ")[0]
    listed = re.findall(r"`([a-z -]+?)(?: FILE)?`", " ".join(re.findall(r"^\|(.*?)\|", table, re.MULTILINE)))
    assert sorted(listed) == sorted(command_names(parser()))


def test_every_variable_that_is_read_is_in_the_manual():
    source = "".join(file.read_text() for package in PACKAGES for file in (ROOT / package).rglob("*.py"))
    read = {*re.findall(r"\"(TAILTUNER_\w+)\"", source), *(rule.variable for rule in all_rules())}
    only_prefixes = {"TAILTUNER_SECRET", "TAILTUNER_ADMIN"}
    manual = " ".join(page.read_text() for page in PAGES)
    assert read - only_prefixes - set(re.findall(r"TAILTUNER_\w+", manual)) == set()
