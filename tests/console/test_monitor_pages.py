import pytest
from django.db import connection
from django.test import Client
from django.test.utils import CaptureQueriesContext

from console.monitoring.incident import moment
from console.monitoring.models import Monitor
from console.monitoring.prometheus import metrics_token
from console.monitoring.summaries import RANGES_S
from console.targets.models import Server, Setting, Target
from tests.support.prometheus import promtool
from tests.support.watching import Watch


def watched(name, *, ago_s=300, **traffic):
    watch = Watch(Target.objects.create(name=name, url=f"http://127.0.0.1:9/{Target.objects.count()}"), ago_s=ago_s)
    watch.traffic(300, step_s=100, **traffic)
    return watch


def test_the_page_says_since_when_which_stage_what_changed_and_how_to_undo_it(operator_client):
    target = Target.objects.create(name="chat", command={"argv": ["vllm", "serve", "m"]}, knobs={"max_num_seqs": 64})
    Server.objects.create(target=target, url="http://127.0.0.1:9")
    watch = Watch(target, ago_s=1200, rules=["p95>2s"], stages=["queue<=500ms", "decode<=1s"])
    target.history.update(since=moment(watch.now_s - 9000))
    first = target.history.get()
    watch.traffic(900, fast=100, step_s=60)
    began_s = watch.now_s
    Setting.objects.create(target=target, knobs={"max_num_seqs": 2}, why="<b>Rollout</b>", since=moment(began_s - 40))
    Target.objects.update(knobs={"max_num_seqs": 2})
    watch.traffic(300, fast=5, slow=20, prompt_tokens=400)
    page = operator_client.get(watch.monitor.get_absolute_url())
    incident = page.context["incident"]
    assert (incident.since, incident.stage) == (moment(began_s), "queue: its mean rose from 10 ms to 2.402 s.")
    assert incident.traffic == ["Mean prompts went from 100 tokens to 400 tokens."]
    for words in ("40 s before it began", "max_num_seqs 64 → 2", "✗ overspends", f"/return/{first.pk}/"):
        assert words in page.text
    assert "<b>Rollout" not in page.text
    assert [each["at"] for each in page.context["charts"]["marks"]] == [pytest.approx((began_s - 40) * 1000, abs=1)]
    for each in [*RANGES_S, "junk"]:
        assert operator_client.get(watch.monitor.get_absolute_url(), {"range": each}).context["charts"]["spans"]


def test_what_changed_keeps_the_cause_however_many_changes_follow(operator_client):
    target = Target.objects.create(name="chat", command={"argv": ["vllm", "serve", "m"]}, knobs={"max_num_seqs": 64})
    Server.objects.create(target=target, url="http://127.0.0.1:9")
    watch = Watch(target, ago_s=600)
    target.history.update(since=moment(watch.now_s - 9000))
    watch.traffic(300, fast=100, step_s=60)
    for number, after_s in enumerate([-40, *range(100, 240, 20)]):
        Setting.objects.create(target=target, knobs={"max_num_seqs": 2 + number}, since=moment(watch.now_s + after_s))
    watch.traffic(300, slow=100, step_s=60)
    changes = operator_client.get(watch.monitor.get_absolute_url()).context["incident"].changes
    assert (len(changes), changes[-1].what, changes[-1].when) == (8, "max_num_seqs 64 → 2", "40 s before it began")


@pytest.mark.parametrize(
    ("earlier", "late", "said"),
    [
        ([0] * 8 + [120] * 2, 60, "2.0 req/s to 1.0"),
        ([6] * 8 + [120] * 2, 60, "2.0 req/s to 1.0"),
        ([30] * 8 + [120] * 2, 120, "0.8 req/s to 2.0"),
    ],
)
def test_arrivals_are_said_to_move_the_way_that_the_chart_shows(operator_client, target, earlier, late, said):
    watch = Watch(target, ago_s=900)
    for count in earlier:
        watch.traffic(60, fast=count, step_s=60)
    watch.traffic(300, slow=late, step_s=60)
    context = operator_client.get(watch.monitor.get_absolute_url()).context
    assert context["incident"].traffic == [f"Arrivals went from {said} req/s."]
    assert context["charts"]["arrivals_rps"][-1] == pytest.approx(late / 60)


def test_figures_that_nobody_has_renewed_are_not_shown_as_the_present(operator_client):
    watch = watched("chat", ago_s=3000, fast=500)
    assert watch.assessment["now"]["verdict"] == "met"
    for path in ("/", watch.monitor.get_absolute_url()):
        text = operator_client.get(path).text
        assert ("? no data" in text.lower(), "✓" in text) == (True, False)
    assert "tailtuner_target_verdict{" not in operator_client.get("/metrics").text


def test_the_home_page_is_worst_first_in_a_constant_number_of_queries(operator_client, queue_run):
    def home():
        with CaptureQueriesContext(connection) as queries:
            return list(operator_client.get("/").context["page"]), len(queries)

    run = queue_run(watched("a good", fast=500).monitor.target)
    _, few = home()
    watched("b quiet", fast=1)
    watched("c silent", ago_s=3000, fast=500)
    watched("d missing", fast=480, slow=20)
    watched("e paging", slow=500)
    rows, many = home()
    assert [each.name for each in rows] == ["e paging", "d missing", "c silent", "b quiet", "a good", "emulated"]
    for query, found in {"MISSED": ["e paging", "d missing"], "good": ["a good"], "nothing": []}.items():
        assert [each.name for each in operator_client.get(f"/?q={query}").context["page"]] == found
    assert (many, rows[4].jobs[0].url) == (few, run.get_absolute_url())
    assert (rows[4].budget, rows[4].p99, rows[4].goodput) == ("100%", "300 ms to 500 ms", "5 req/s")


def test_the_form_sets_a_monitor_up_and_keeps_bad_input(operator_client, target):
    url = f"/targets/{target.pk}/monitor/"
    assert operator_client.get(url, {"range": "6h"}).url == f"/targets/{target.pk}/?range=6h"
    fields = {"source": "scrape", "slo": "e2e:p99<=1.2s", "rules": "p95 above two"}
    form = operator_client.post(f"{url}edit/", fields).context["form"]
    assert (list(form.errors), form["rules"].value()) == (["rules"], "p95 above two")
    page = operator_client.post(f"{url}edit/", fields | {"rules": ""}, follow=True)
    assert "cuts the server&#x27;s bucket from 1 s to 1.5 s" in page.text
    assert f'instance=\\"{target.url.removeprefix("http://")}' in operator_client.get(f"{url}rules.yml").text
    assert "No request" in operator_client.post(f"{url}study/", follow=True).text
    operator_client.post(f"{url}delete/")
    assert not Monitor.objects.exists()


def test_our_metrics_take_the_token_and_pass_promtool():
    watched('a "b"\\', fast=480, slow=20)
    answers = [Client().get("/metrics", headers={"authorization": each}) for each in ("", "Bearer é", "Bearer ")]
    assert [each.status_code for each in answers] == [401] * 3
    bearer = {"authorization": f"Bearer {metrics_token()}"}
    assert Client().get("/", headers=bearer).status_code == 302
    text = Client().get("/metrics", headers=bearer).text
    assert r'tailtuner_target_verdict{target="a \"b\"\\",verdict="missed"} 1.0' in text
    assert r'tailtuner_target_restarting{target="a \"b\"\\"} 0.0' in text
    assert "tailtuner_target_replicas_needed{" not in text
    promtool("check", "metrics", stdin=text)
