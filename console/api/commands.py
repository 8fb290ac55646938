"""What the remote command line calls. The console runs each command's own code, and sends back what it printed."""

import io
from argparse import Namespace
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Annotated, BinaryIO

import msgspec
from django.http import HttpRequest
from ninja import Body, File, UploadedFile
from pydantic import Field

from benchmarks.errors import BadInput, TailtunerError
from console.accounts.roles import Role, current_actor
from console.api.errors import Refusal
from console.api.idempotency import Key, done_once, started_once
from console.api.middleware import refusal_of
from console.api.routing import Subject, needs
from console.api.schemas import In, Json, Out, stream_of
from console.cli.jobs import length_s, raise_failure, title_of
from console.cli.parsers import function_named, parser
from console.cli.remote.offers import Offer, offer_for
from console.cli.terminal import BAD_INPUT, COULD_NOT_MEASURE, STANDARD_STREAM, Note, Piece, Terminal, using
from console.jobs.models import Event, Job, State
from console.jobs.services import find_job
from console.schedules.models import OPEN_STAGES, Turn
from console.studies.models import Study
from console.studies.services import resume_study

router = Subject("Command line")

Arguments = Annotated[list[str], Field(min_length=1, max_length=1000, examples=[["runs", "--json"]])]


@dataclass
class RemoteTerminal(Terminal):
    """The console's end of a remote user's terminal. It has only what the caller sent, and keeps what is shown."""

    files: Mapping[str, BinaryIO] = field(default_factory=dict)
    sent_variables: Mapping[str, str] = field(default_factory=dict)
    has_screen: bool = False
    shown: list[Piece] = field(default_factory=list)

    is_local = False

    def show(self, piece: Piece) -> None:
        self.shown.append(piece)

    def source(self, name: str) -> BinaryIO:
        if name not in self.files:
            raise BadInput(f"{name} was not sent along, and the console reads none of its own files. Upload it.")
        self.files[name].seek(0)
        return self.files[name]

    def has_file(self, name: str) -> bool:
        return name in self.files

    def standard_input(self) -> BinaryIO:
        return self.files.get(STANDARD_STREAM) or io.BytesIO()

    def variables(self) -> Mapping[str, str]:
        return self.sent_variables

    def is_screen(self) -> bool:
        return self.has_screen

    def check_writable(self, name: str) -> None:
        """The client has checked."""


class Command(In):
    arguments: Arguments
    variables: dict[str, str] = Field({}, description="Those of the caller's environment that the command reads.")
    file_names: list[str] = Field([], description="Of `files`, in order, as the arguments write them.")
    is_screen: bool = False


class Continuation(In):
    arguments: Arguments
    subject: str = Field(pattern=r"^[a-z]{1,20}-[0-9]{1,15}$")


class Answer(Out):
    output: list[Json]
    status: int | None = Field(description="The exit status. While it is null, follow `job`, and then continue.")
    subject: str | None
    job: Json | None


@router.post("/commands", response=Answer)
@needs(Role.VIEWER)
def run_command(
    request: HttpRequest, command: Body[Command], files: File[list[UploadedFile] | None] = None, key: Key = None
) -> Json:
    """Run a command.
    Each takes the role of its page. This is the remote command line's own protocol; scripts do better with the others.
    """
    if len(files := files or []) != len(command.file_names):
        raise BadInput("Give one name for each file.", field="file_names")
    uploads = {name: stream_of(each) for name, each in zip(command.file_names, files, strict=True)}
    remote = RemoteTerminal(uploads, command.variables, command.is_screen)
    with using(remote):
        options, offer = _admitted(command.arguments)
        if not offer.start:
            work = partial(_answer, remote, lambda: _ended(function_named(options.handler)(options)))
            return work() if offer.can_repeat else done_once(request, work)
        start = function_named(offer.start)
        if offer.subject == "turn":  # Its job may come later.
            return done_once(request, lambda: _answer(remote, lambda: _next(options, offer, start(options))))
        return _answer(remote, lambda: _next(options, offer, started_once(request, lambda: start(options))))


@router.post("/commands/continue", response=Answer)
def continue_command(request: HttpRequest, body: Continuation) -> Json:
    """Get the result of a command whose job has ended."""
    with using(remote := RemoteTerminal()):
        options, offer = _admitted(body.arguments)
        kind, _, number = body.subject.partition("-")
        subject = Turn.objects.filter(pk=number).first() if kind == "turn" else find_job(body.subject)
        if kind != offer.subject or not subject:
            raise Refusal(
                "not_found", f"This command has no {body.subject}. It may have been deleted.", field="subject"
            )
        return _answer(remote, lambda: _next(options, offer, _unless_cut_off(subject)))


def _admitted(arguments: list[str]) -> tuple[Namespace, Offer]:
    if arguments[0].startswith("-"):
        raise BadInput("Begin with a command, such as runs.", field="arguments")
    options = parser().parse_args(arguments)
    if not (offer := offer_for(options)):
        raise BadInput("That command works only on the console's own machine. Run it there.", field="arguments")
    if (role := current_actor().role) < offer.role:
        raise Refusal("forbidden", refusal_of(offer.role, role))
    return options, offer


def _answer(remote: RemoteTerminal, work: Callable[[], Json]) -> Json:
    try:
        progress = work()
    except TailtunerError as error:
        remote.show(Note(f"tailtuner: {error}"))
        progress = _ended(BAD_INPUT if isinstance(error, BadInput) else COULD_NOT_MEASURE)
    return {"output": msgspec.json.decode(msgspec.json.encode(remote.shown))} | progress


def _ended(status: int | None) -> Json:
    return {"status": status or 0, "subject": None, "job": None}


def _next(options: Namespace, offer: Offer, subject: Job | Turn | None) -> Json:
    if isinstance(subject, Turn) and subject.stage in OPEN_STAGES:
        job = subject.rollout or subject.job
        to_follow = _to_follow(job) if job and job.is_active else None
        return {"status": None, "subject": f"turn-{subject.pk}", "job": to_follow}
    if isinstance(subject, Job):
        if subject.is_active:
            return {"status": None, "subject": subject.stream, "job": _to_follow(subject)}
        raise_failure(subject)
    return _ended(function_named(offer.report)(options, subject))


def _to_follow(job: Job) -> Json:
    """What it did before it was resumed is not shown again."""
    events = Event.objects.filter(stream=job.stream).order_by("sequence").values_list("sequence", flat=True)
    after = events.filter(kind="end", sequence__lt=events.last() or 0).last() or 0
    return {"job": job.stream, "title": title_of(job), "length_s": length_s(job), "after": after}


def _unless_cut_off(subject: Job | Turn) -> Job | Turn:
    """A console that is shut down stops its studies. One that a command is waiting for goes on."""
    if isinstance(subject, Study) and subject.state == State.STOPPED and not (subject.stop_requested or subject.inline):
        return resume_study(subject.pk)
    return subject
