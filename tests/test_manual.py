import re
import shlex
from pathlib import Path

import pytest

from console.cli.parsers import parser
from console.retention.services import all_rules
from scripts import references

ROOT = Path(__file__).parent.parent
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
PACKAGES = ("benchmarks", "console", "emulator", "gateway", "tuner")
CODE_BLOCK = re.compile(r"^```.*?^```", re.MULTILINE | re.DOTALL)
COMMAND = re.compile(r"(?:^|[\s(])(?:\.venv/bin/)?tailtuner ([a-z].*?)(?=\s+(?:[<>|#]|&&?)(?:\s|$)|\)?$)", re.MULTILINE)

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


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


def source_text():
    return "".join(file.read_text() for package in PACKAGES for file in (ROOT / package).rglob("*.py"))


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
    paths = [str(page.relative_to(ROOT)) for page in ROOT.glob("docs/**/*.md")]
    assert [path for path in paths if f"({path})" not in readme] == []


@pytest.mark.parametrize("name", references.PAGES)
def test_a_generated_reference_is_up_to_date(name):
    assert (references.FOLDER / name).read_text() == references.up_to_date(name), "Run: make docs"


def test_every_flag_says_what_it_does():
    flags = [(name, each) for name, command in references.COMMANDS.items() for each in command._actions]
    assert [(name, each.dest) for name, each in flags if not each.help] == []


def test_every_page_that_the_source_names_exists():
    deployed = "".join(file.read_text() for file in [ROOT / "docker-compose.yml", *ROOT.glob("deploy/*.*")])
    named = set(re.findall(r"docs/[\w/-]+\.md", source_text() + deployed))
    assert [path for path in named if not (ROOT / path).is_file()] == []


def test_troubleshooting_quotes_only_what_the_program_says():
    templates = "".join(file.read_text() for file in ROOT.glob("templates/**/*.html"))
    said = re.sub(r'"\s*\n\s*f?"', "", source_text()) + templates  # A long message is written over several lines.
    quotes = re.findall("“(.*?)”", (ROOT / "docs/troubleshooting.md").read_text())
    assert len(quotes) > 20
    assert [part for quote in quotes for part in quote.split(" … ") if part not in said] == []


def test_every_variable_that_is_read_is_in_the_manual():
    read = {*re.findall(r"\"(TAILTUNER_\w+)\"", source_text()), *(rule.variable for rule in all_rules())}
    only_prefixes = {"TAILTUNER_SECRET", "TAILTUNER_ADMIN"}
    manual = " ".join(page.read_text() for page in PAGES)
    assert read - only_prefixes - set(re.findall(r"TAILTUNER_\w+", manual)) == set()
