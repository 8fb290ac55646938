"""`tailtuner preview-cache`."""

from argparse import Namespace

from benchmarks.errors import CannotMeasure
from console.cli import output
from console.cli.inputs import request_from
from console.cli.jobs import job_owner
from console.cli.terminal import terminal
from console.gateways import previews
from console.gateways.models import Preview
from console.gateways.requests import PreviewRequest
from gateway.cache_settings import KEY_VARIABLE


def start_preview(options: Namespace) -> Preview:
    options.embeddings_key = options.embeddings_key or terminal().variables().get(KEY_VARIABLE)
    return previews.start_preview(request_from(options, PreviewRequest), notify=output.note, **job_owner())


def report_preview(options: Namespace, job: Preview) -> None:
    if not job.result:
        raise CannotMeasure(f"{job} was stopped before it had sent the prompts twice.")
    words = previews.in_words(job.result)
    output.answer(options, {"preview": job.pk} | job.result, "\n".join([words["headline"], *words["notes"]]))
    for head, *rows in () if options.json else filter(None, (words["latencies"], words["pairs"])):
        output.print_table(head, rows, text_columns=len(head))
