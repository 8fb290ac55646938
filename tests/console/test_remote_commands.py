"""The console's end of the remote command line."""

import argparse
import base64
import inspect
import re
import shlex

import pytest
import trustme

from console.accounts.roles import Role
from console.cli import inputs
from console.cli.parsers import function_named, parser
from console.cli.remote import offers
from console.cli.remote.attachments import READ_FLAGS, WRITTEN_FLAGS
from console.jobs.models import State
from console.jobs.services import execute, find_job, request_stop
from console.runs.models import Run
from console.studies.models import Study
from console.targets.models import Target
from tests.support.api import Api
from tests.support.emulators import EMULATOR

# What is expected, apart from what the offers declare. Any other command takes an operator.
VIEWERS = (
    "alert list, compare, factsheet, monitor list, monitor rules, monitor status, runs, schedule history, "
    "schedule list, target history, target list, token list, token revoke"
)
ADMINS = ("receiver", "settings", "user")
NOBODY = (
    "adopt-key, backup, beat, expire, export, gateway, login-link, monitor token, plugin, restore, token add, up, web, "
    "worker, workload"
)
BENCH = "bench --concurrency 2 --requests 6 --warmup 0 --output-tokens 4"


def commands_in(top, words=()):
    nested = [each for each in top._actions if isinstance(each, argparse._SubParsersAction)]
    if not nested:
        yield words, top
    for name, child in nested[0].choices.items() if nested else ():
        yield from commands_in(child, (*words, name))


def least_arguments(command):
    needed = [each for each in command._actions if each.required]
    needed += [group._group_actions[0] for group in command._mutually_exclusive_groups if group.required]
    return [word for each in needed for word in (*each.option_strings[:1], next(iter(each.choices or ["987654"])))]


def printed(answer):
    return "".join(each.get("text") or base64.b64decode(each["data"]).decode() for each in answer["output"])


def test_every_command_admits_just_the_roles_that_it_should():
    callers, commands = [Api(role) for role in Role if role], list(commands_in(parser()))
    for words, command in commands:
        name = " ".join(words)
        needed = Role.VIEWER if name in VIEWERS.split(", ") else Role.ADMIN if words[0] in ADMINS else Role.OPERATOR
        for api in callers:
            expected = 400 if name in NOBODY.split(", ") else 200 if api.token.role_now >= needed else 403
            response = api.command(*words, *least_arguments(command))
            assert response.status_code == expected, (name, api.token.role, response.text)
    assert {command.get_default("handler") for _, command in commands} >= offers.OFFERS.keys()
    assert callers[0].command("factsheet", "1", "--publish").status_code == 403
    assert callers[0].command("simulate", "--list-scenarios").json()["status"] == 0
    for words in (["--version"], ["runs", "--help"], ["runs", "--wrong"], ["shell"], [""]):
        assert callers[-1].command(*words).status_code == 400


def test_an_offered_command_reaches_files_and_variables_only_through_its_terminal():
    """A new flag or print that forgot the remote user would act on the console's own machine."""
    direct = re.compile(r"(?<![\w.])(print|open|input|Path)\(|os\.environ|sys\.std|inline=True,?\n")
    handlers = [offer.start or handler for handler, offer in offers.OFFERS.items()]
    modules = {inspect.getmodule(function_named(each)) for each in (*handlers, "jobs:job_owner", "output:say")}
    readers = (inputs.request_from, inputs.upload_named, inputs._value_of, inputs._text_of)
    sources = {each.__name__: inspect.getsource(each) for each in (*modules, *readers)}
    assert {name: found[0] for name, source in sources.items() if (found := direct.search(source))} == {}
    for words, command in commands_in(parser()):
        if command.get_default("handler") in offers.OFFERS:
            files = {each.dest for each in command._actions if re.search("FILE|csv", str(each.metavar))}
            assert files <= {*READ_FLAGS, *WRITTEN_FLAGS}, words


@pytest.mark.parametrize(
    "flags",
    [
        f"--launch '{EMULATOR}'",
        "--target keyed --api-key other",
        "--target keyed --header 'X-Org: other'",
        "--target keyed --ca-cert ca.pem",
        "--target managed --declare backend=env:BACKEND",
        "--url {url} --docker",
        "--url {url} --api-key other",
    ],
)
def test_an_operator_cannot_do_by_flags_what_the_pages_forbid(flags, emulator_url):
    admin, files = Api(Role.ADMIN), {"ca.pem": trustme.CA().cert_pem.bytes()}
    admin("POST /targets", {"name": "keyed", "url": emulator_url, "api_key": "k"})
    admin("POST /targets", {"name": "managed", "launch": EMULATOR})
    answer = Api(Role.OPERATOR).command(*shlex.split(f"{BENCH} {flags.format(url=emulator_url)}"), files=files).json()
    assert (answer["status"], "Only an admin" in printed(answer)) == (2, True)
    assert not Run.objects.exists()


@pytest.mark.parametrize(
    "line",
    [
        "bench --target emulated --trace {file}",
        "bench --target emulated --concurrency 1 --prompts {file}",
        "bench --target emulated --concurrency 1 --ca-cert {file}",
        "simulate --rate 1 --fit {file}",
        "simulate --scenario {file}",
        "import {file}",
        "settings load {file}",
        "settings load sent.yaml",
        "schedule add x --cron '0 3 * * *' -- bench --target emulated --trace {file}",
    ],
)
def test_not_even_an_admin_makes_the_console_read_its_own_files(line, target, tmp_path):
    (file := tmp_path / "own.csv").write_text(
        "start_s,ttft_s,e2e_s,prompt_tokens,output_tokens\n0,1,2,8,4\n1,1,2,8,4\n"
    )
    sent = {"sent.yaml": f"workloads: {{own: {{trace: {file}}}}}".encode()}
    answer = Api(Role.ADMIN).command(*shlex.split(line.format(file=file)), files=sent).json()
    assert answer["status"] == 2
    assert re.search("not sent along|cannot be read as text|does not hold", printed(answer))


def test_the_console_writes_no_file_and_lends_no_variable(target, tmp_path, monkeypatch):
    monkeypatch.setenv("TAILTUNER_API_KEY", "its own")
    api, arguments = Api(Role.ADMIN), [*BENCH.split(), "--url", target.url, "--junit", str(tmp_path / "out.xml")]
    started = api.command(*arguments).json()
    assert Run.objects.get().sealed_secrets == ""
    execute(find_job(started["subject"]))
    answer = api("POST /commands/continue", {"arguments": arguments, "subject": started["subject"]})
    assert (answer["status"], answer["output"][0]["name"]) == (0, arguments[-1])
    assert list(tmp_path.iterdir()) == []
    assert api.refusal("POST /commands/continue", {"arguments": ["tune"], "subject": started["subject"]})[0] == 404


def test_a_repeated_command_acts_once(target):
    api = Api(Role.OPERATOR)
    for key, line in (("a", f"{BENCH} --target emulated"), ("b", f"target add second --url {target.url}")):
        first, second = (api.command(*line.split(), key=key).json() for _ in range(2))
        assert first == second
        assert first["status"] in (None, 0)
    assert (Run.objects.count(), Target.objects.count()) == (1, 2)


def test_a_study_that_a_shutdown_stopped_goes_on_but_not_one_that_a_person_did(target):
    api, arguments = Api(Role.OPERATOR), ["tune", "--target", "emulated", "--slo", "e2e:p99<=5s"]
    waiting = {"arguments": arguments, "subject": api.command(*arguments).json()["subject"]}
    Study.objects.update(state=State.STOPPED)
    assert api("POST /commands/continue", waiting)["status"] is None
    assert Study.objects.get().state == State.QUEUED
    request_stop(Study.objects.get())
    assert api("POST /commands/continue", waiting)["status"] == 1
