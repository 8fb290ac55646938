"""An edit of a stored workload takes effect, or is refused."""

import io

import pytest
from django.core.files.uploadedfile import SimpleUploadedFile

from benchmarks.errors import BadInput
from benchmarks.files.options import ReadOptions
from benchmarks.files.workload_files import read_workload_file
from console.accounts.roles import Actor, Role, acting_as
from console.runs.requests import BenchmarkRequest
from console.runs.services import resolve
from console.settings_file.services import load_yaml
from console.whatif.requests import SimulationRequest
from console.whatif.services import resolve_simulation
from console.workloads.models import StoredWorkload
from console.workloads.services import with_data
from tests.support.api import Api

TRACE = b"time,input_tokens,output_tokens\n0,20,2\n50,30,3\n"
FORM = {"name": "mine", "prompt_tokens": 8, "output_tokens": 4, "shared_prefix_tokens": 0, "api": "chat"}


@pytest.fixture
def save(operator_client):
    """Posts the form of a trace that was stored in seconds, and gives its errors."""

    def post(address=None, *, with_file=False, **fields):
        upload = {"upload": SimpleUploadedFile("t.csv", TRACE)} if with_file else {}
        address = address or f"/workloads/{StoredWorkload.objects.get().pk}/edit/"
        page = operator_client.post(address, FORM | {"source": "trace"} | upload | fields)
        return dict(page.context["form"].errors) if page.status_code == 200 else {}

    assert not post("/workloads/new/", with_file=True, time_unit="s")
    return post


def lasts_s():
    return with_data(StoredWorkload.objects.get().workload).data.starts_s[-1]


@pytest.mark.parametrize("option", [{"time_unit": "ms"}, {"date_order": "dmy"}, {"decimal": ","}])
def test_another_way_of_reading_needs_the_file_again(save, option):
    (message,) = save(**option, name="renamed")["upload"]
    assert "Choose the file again" in message
    assert (StoredWorkload.objects.get().name, lasts_s()) == ("mine", 50)


def test_the_unit_changes_with_the_file_and_other_edits_need_none(save):
    assert not save(time_unit="ms", with_file=True)
    assert not save(time_unit="ms", api="completions")
    assert not save(name="renamed")
    assert lasts_s() == 0.05


@pytest.mark.parametrize(
    ("field", "refusal"), [("time_unit: ms", "not kept"), ("output_tokens: 9", "sets the lengths")]
)
def test_a_settings_file_is_refused_a_field_that_would_do_nothing(save, field, refusal):
    with acting_as(Actor("admin", "command line", Role.ADMIN)):
        load_yaml("workloads: {mine: {trace: t.csv, time_unit: s}}", secrets={})
        with pytest.raises(BadInput, match=refusal):
            load_yaml(f"workloads: {{mine: {{trace: t.csv, {field}}}}}", secrets={})


def test_the_api_refuses_a_length_that_the_trace_sets_unless_it_is_unchanged(save):
    api = Api()
    assert api.refusal("PATCH /workloads/mine", {"output_tokens": "9"}) == (400, "output_tokens")
    assert api("PATCH /workloads/mine", {"output_tokens": "4", "api": "completions"})["api"] == "completions"
    assert api("PATCH /workloads/mine", {"output_tokens": "9", "file": None})["output_tokens"] == "9"


def test_a_benchmark_cannot_read_a_stored_trace_in_another_unit(save, target):
    with pytest.raises(BadInput, match="Give the file itself"):
        resolve(BenchmarkRequest.of({"workload": "mine", "time_unit": "ms"}), target=target)


def test_nor_can_a_simulation(save):
    with pytest.raises(BadInput, match="Give the file itself"):
        resolve_simulation(SimulationRequest.of({"workload": "mine", "time_unit": "ms", "profile": "demo"}))


def test_a_unit_that_a_file_of_dates_has_no_use_for_is_noted():
    content = io.BytesIO(b"time,input_tokens,output_tokens\n2024-01-31 10:00:00,20,2\n2024-01-31 10:00:05,30,3\n")
    assert "the one given was not used" in read_workload_file(content, options=ReadOptions(time_unit="ms")).notes[0]
