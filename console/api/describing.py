"""The API as a whole, and its OpenAPI description."""

from importlib import import_module
from typing import Any

from django.conf import settings
from django.http import Http404
from ninja import NinjaAPI
from ninja.errors import HttpError, ValidationError

from benchmarks.files.options import MAX_FILE_BYTES
from console.api.errors import answer_error
from console.api.limits import MOST_BODY_BYTES, MOST_ITEMS
from console.api.middleware import PREFIX
from console.api.routing import Subject
from console.api.schemas import Error

_MODULES = (
    "targets slos workloads runs studies simulations rollouts gateways jobs schedules monitors alerts receivers "
    "factsheets settings_file tokens users audit commands"
)
_ABOUT = """Send a token as `Authorization: Bearer TOKEN`.
Keys may be added to an answer; none is renamed or removed.

A call that starts a job answers 202 at once.
Follow the job under **Jobs**, and then read it again.

Limits: {calls:,} calls a minute for each token,
{json_mib:g} MiB of JSON, {file_mib} MiB of files, {items} items a page.
"""


class _Api(NinjaAPI):
    def get_openapi_schema(self, **options: Any) -> Any:
        schema = super().get_openapi_schema(path_prefix=PREFIX)
        sizes = {"json_mib": MOST_BODY_BYTES / 2**20, "file_mib": MAX_FILE_BYTES >> 20, "items": MOST_ITEMS}
        schema["info"]["description"] = _ABOUT.format(calls=settings.API_CALLS_PER_MINUTE, **sizes)
        schema["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
        error = Error.model_json_schema(ref_template="#/components/schemas/{model}")
        schema["components"]["schemas"] |= error.pop("$defs") | {"Error": error}
        return schema


api = _Api(title="tailtuner", version="1", urls_namespace="api", docs_url=None)
SUBJECTS: list[Subject] = [import_module(f"console.api.{name}").router for name in _MODULES.split()]
for _subject in SUBJECTS:
    api.add_router("", _subject)
for _kind in (Exception, Http404, HttpError, ValidationError):
    api.add_exception_handler(_kind, answer_error)
