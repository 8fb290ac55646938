import re
from datetime import timedelta
from html import unescape

import pytest
from django.utils import timezone

from console.accounts.roles import Role
from console.alerts.models import Receiver
from console.alerts.services import announce
from console.choices.models import Choice
from console.runs.models import Run
from console.runs.services import load_job_fields
from console.slos.models import StoredSlo
from console.targets.models import Target
from console.tokens.services import make_token
from tests.support.crowding import SLO, Crowd
from tests.support.measuring import SHORT
from tests.support.page_finding import plain_paths


def names(client, query):
    return [each.name for each in client.get(f"/targets/?{query}").context["page"]]


def test_a_list_is_searched_filtered_and_sorted_by_its_address(operator_client):
    Target.objects.create(name="chat eu", url="http://a", gpu_model="H100", price_per_hour=2)
    Target.objects.create(name="chat us", command={"argv": ["vllm", "serve", "m"]}, price_per_hour=9)
    Target.objects.create(name="batch 100%", url="http://c")
    assert (
        names(operator_client, "")
        == names(operator_client, "sort=x&kind=y&q=%00")
        == ["batch 100%", "chat eu", "chat us"]
    )
    assert names(operator_client, "q=CHAT+h100") == ["chat eu"]
    assert names(operator_client, "q=%25") == ["batch 100%"]
    assert names(operator_client, "kind=managed") == names(operator_client, "q=vllm") == ["chat us"]
    assert names(operator_client, "sort=price") == ["chat us", "chat eu", "batch 100%"]


def test_runs_are_found_by_target_number_and_verdict(operator_client, queue_run):
    first, second = queue_run(), queue_run()
    Run.objects.filter(pk=first.pk).update(report={"verdict": "missed"})
    for query, found in {"q=emulated": [second, first], "verdict=missed": [first], "q=other": []}.items():
        assert list(operator_client.get(f"/runs/?{query}").context["page"]) == found


def listed(client, path, **query):
    return [str(each) for each in client.get(path, query).context["page"]]


def test_search_ignores_case_and_accents_and_names_sort_a_to_z(operator_client):
    in_order = ["alpha", "Élan", "gpu 2", "GPU 10", "Łódź", "Straße", "Zebra", "Ωμέγα", "Чат"]
    for name in sorted(in_order):
        StoredSlo.objects.create(name=name, objectives="e2e:p99<=5s")
    assert listed(operator_client, "/slos/") == in_order
    assert listed(operator_client, "/slos/", q="l") == ["alpha", "Élan", "Łódź"]
    typed = {"ELAN": "Élan", "e\u0301lan": "Élan", "álpha": "alpha", "lodz": "Łódź", "STRASSE": "Straße"}
    for query, name in (typed | {"ΩΜΕΓΑ": "Ωμέγα", "чАТ": "Чат"}).items():
        assert listed(operator_client, "/slos/", q=query) == [name]


def test_a_runs_name_finds_that_run_alone(operator_client, queue_run):
    run = queue_run(concurrency=4, requests=4)
    run.row().delete()
    for run.pk in (4, 5, 14, 40):
        run.save()
    assert listed(operator_client, "/runs/", q="run 4") == ["Run 4"]
    assert listed(operator_client, "/runs/", q="Run 2") == []
    assert listed(operator_client, "/runs/", q="emulated 4") == ["Run 40", "Run 14", "Run 5", "Run 4"]


def test_jobs_sort_by_the_name_that_their_target_shows_and_then_by_age(operator_client, queue_run):
    zebra, elan = (Target.objects.create(name=name, url="http://a") for name in ("Zebra", "élan"))
    older, last, newer = map(str, (queue_run(on=elan), queue_run(on=zebra), queue_run(on=elan)))
    assert listed(operator_client, "/runs/", sort="target") == [newer, older, last]
    assert listed(operator_client, "/runs/", sort="target", q="queued") == [newer, older, last]


def test_search_follows_a_job_that_changes_or_ends_again(operator_client, queue_run):
    run = queue_run()
    earlier, later = (timezone.now() - timedelta(hours=hours) for hours in (2, 1))
    for state, ended_at in (("running", None), ("paused", earlier), ("stopped", later)):
        assert listed(operator_client, "/runs/", q=state) == []
        run.row().update(state=state, ended_at=ended_at)
        assert listed(operator_client, "/runs/", q=state) == [str(run)]


def test_search_finds_the_figures_that_are_recovered_just_after_a_job_has_ended(operator_client, queue_run):
    run = queue_run()
    run.row().update(state="failed", ended_at=timezone.now())
    assert listed(operator_client, "/runs/", q="123 ms") == []
    run.row().update(report={"e2e_ms": {"p99": 123}})
    assert listed(operator_client, "/runs/", q="123 ms") == [str(run)]


def test_matches_are_paged(operator_client):
    StoredSlo.objects.bulk_create(StoredSlo(name=f"é {n}", objectives="e2e:p99<=5s") for n in range(52, 0, -1))
    assert listed(operator_client, "/slos/", q="e", page=2) == ["é 51", "é 52"]


def rows_of(page):
    """The texts of each row of the list, without its buttons and captions."""
    body = re.search(r"<tbody>(.*?)</tbody>", page.rpartition('type="search"')[2], re.DOTALL)
    others = r'<(svg|button).*?</\1>|<a [^>]*>(Trend|Activity|Revoke)</a>|<\w+ class="narrow-only">[^<]*'
    cells = re.sub(others, "", body[1] if body else "", flags=re.DOTALL)
    rows = (re.split(r"<[^>]*>", row) for row in cells.split("</tr>")[:-1])
    return [[unescape(text).strip(" \n,→") for text in row if re.search(r"\w", text)] for row in rows]


@pytest.mark.slow
def test_every_list_finds_a_row_by_each_text_that_it_shows(admin_client, admin_user, emulator_url):
    Crowd(emulator_url).add_targets(1)
    make_token(admin_user, "ci", role=Role.VIEWER, days=1)
    Receiver.objects.create(name="on call", format="email", shown_address="ops@example.com", is_enabled=True)
    announce("told", target=(target := Target.objects.last()), kind="latency", severity="page", title="Slow")
    result = {"choice": "fp8", "candidates": [{}] * 7}
    chosen = {"state": "completed", "verdict": "met", "result": result, "terms_snapshot": {}, "load_snapshot": {}}
    Choice.objects.create(**load_job_fields(target, SLO, SHORT), **chosen)
    # With a blank search, since a short list of targets has no search box otherwise.
    pages = {path: admin_client.get(f"{path}?q=+").text for path in plain_paths() if path.endswith("/")}
    firsts = {path: rows_of(page)[0] for path, page in pages.items() if 'type="search"' in page}
    assert {"/", "/runs/", "/choices/", "/audit/", "/alerts/receivers/deliveries/"} <= set(firsts)
    missed = [
        (path, text)
        for path, row in firsts.items()
        for text in row
        if row not in rows_of(admin_client.get(path, {"q": text}).text)
    ]
    assert not missed, str(missed)


@pytest.mark.parametrize(
    "path",
    [
        "runs",
        "studies",
        "rollouts",
        "schedules",
        "alerts",
        "what-if",
        "factsheets",
        "gateways",
        "targets",
        "slos",
        "workloads",
    ],
)
def test_every_choice_of_every_list_can_be_asked_for(operator_client, path):
    for name, choices, _ in operator_client.get(f"/{path}/?q=a").context["finder"]["selects"]:
        for choice in choices:
            assert "Nothing matches" in operator_client.get(f"/{path}/", {name: choice, "q": "none 7"}).text
