"""A call that is retried with the same Idempotency-Key does its work once."""

import hashlib
from collections.abc import Callable
from contextvars import ContextVar
from typing import Annotated, Any

from django.db import IntegrityError, transaction
from django.dispatch import receiver
from django.utils.crypto import salted_hmac
from ninja import Header

from benchmarks.errors import TailtunerError
from console.api.errors import Refusal
from console.api.models import KeyedCall
from console.api.schemas import Json
from console.jobs.models import Job
from console.jobs.services import find_job, queued

_HEADER = "Idempotency-Key"
_ABOUT = "Any text of yours. A repeat with the same key and body gives the first call's job, and starts none."

Key = Annotated[str | None, Header(alias=_HEADER, max_length=200, description=_ABOUT)]

_starting: ContextVar[KeyedCall | None] = ContextVar("starting", default=None)


def started_once(request: Any, start: Callable[[], Any]) -> Any:
    """The key is stored in the transaction that queues the job, so neither a crash nor a race can start two."""
    if not (call := _call_of(request)):
        return start()
    if earlier := _earlier(call):
        return _job_of(earlier)
    context = _starting.set(call)
    try:
        if (job := start()) and not call.pk:  # It queued nothing, as when a rollout is promoted.
            _store_key(job)
        return job
    except (IntegrityError, TailtunerError):
        if earlier := _earlier(call):  # A twin of this call was first.
            return _job_of(earlier)
        raise
    finally:
        _starting.reset(context)


def _job_of(call: KeyedCall) -> Job:
    if not (job := find_job(call.job)):
        raise Refusal("gone", f"That key started {call.job}, which has been deleted. Use a new key.", field=_HEADER)
    return job


@receiver(queued)
def _store_key(job: Job, **_: Any) -> None:
    if (call := _starting.get()) and not call.pk:
        call.job = job.stream
        call.save()


def done_once(request: Any, work: Callable[[], Json]) -> Json:
    """For work that is too slow to share a transaction with its key. After a crash it is not done again."""
    if not (call := _call_of(request)):
        return work()
    try:
        with transaction.atomic():
            call.save()
    except IntegrityError:
        if (earlier := _earlier(call)) and earlier.answer is not None:
            return earlier.answer
        cause = "The first attempt was cut off or is still going on, so it may have taken effect."
        raise Refusal("unknown_outcome", f"{cause} Look, then repeat it.", field=_HEADER) from None
    try:
        call.answer = work()
    except (TailtunerError, Refusal):
        call.delete()
        raise
    call.save(update_fields=["answer"])
    return call.answer


def _call_of(request: Any) -> KeyedCall | None:
    if not (key := request.headers.get(_HEADER)):
        return None
    digest = hashlib.sha256(request.get_full_path().encode())
    if request.content_type == "multipart/form-data":  # Its boundary changes from one attempt to the next.
        digest.update(ascii(sorted(request.POST.lists())).encode())
        for file in (each for _, files in sorted(request.FILES.lists()) for each in files):
            digest.update(hashlib.file_digest(file.file, "sha256").digest())
            file.seek(0)
    else:
        digest.update(request.body)
    fingerprint = salted_hmac("tailtuner.call", digest.hexdigest(), algorithm="sha256")  # A body can hold a password.
    return KeyedCall(user=request.user, key=key, fingerprint=fingerprint.hexdigest())


def _earlier(call: KeyedCall) -> KeyedCall | None:
    earlier = KeyedCall.objects.filter(user=call.user, key=call.key).first()
    if earlier and earlier.fingerprint != call.fingerprint:
        raise Refusal("conflict", "That key was used for a different call. Give each call its own.", field=_HEADER)
    return earlier
