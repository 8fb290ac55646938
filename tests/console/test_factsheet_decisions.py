"""What a factsheet tells a manager, and that one published without it gains none of it."""

import base64
import hashlib
import html
import json
import re
from datetime import timedelta
from pathlib import Path

import pytest
from django.utils import timezone

from benchmarks.reports.conditions import Conditions
from console.accounts.roles import Role
from console.factsheets.builders import choice_factsheet, period_factsheet, run_factsheet, study_factsheet
from console.factsheets.exports import export
from console.factsheets.inputs import Inputs
from console.factsheets.layout import compared_versions, layout_of
from console.factsheets.models import Version
from console.factsheets.services import publish
from console.runs.records import report_fields, store_records
from console.studies.models import Study
from console.studies.page import next_step
from console.targets.models import Target
from tests.console.test_choice_winners import DOCKER, stored, stored_choice
from tests.console.test_factsheets import BATCH, ENERGY, pdf_pages, stored_run, stored_study, texts_of
from tests.support.api import Api
from tests.support.stalling import records_with
from tuner.space import Dimension

RELEASED = Path(__file__).with_name("factsheet-format-1.json")  # The .md beside it is what version 1 printed for it.
NEAR_THE_LIMIT = 1.32  # A slowness whose verdict is inconclusive.
GAIN = {"before": 5.0, "after": 20.0, "change": 15.0, "interval": [14.0, 16.0], "share": 3.0, "exceeds_noise": True}


@pytest.fixture
def gpu():
    return Target.objects.create(name="prod", url="http://gpu-7:8000", price_per_hour=3.6, currency="EUR")


def tuned_study(target, *, winner=16, state="completed", verdict="inconclusive", **findings):
    """Its best trial is at 20 req/s and too near the limit for a verdict. The one at 10 req/s is its proof."""
    trials = (
        {"rate_rps": 5, "knobs": {"rate": 5, "max_num_seqs": 8}},
        {"rate_rps": 6, "knobs": {"rate": 6, "max_num_seqs": 16}, "role": "probe"},
        {"rate_rps": 10, "knobs": {"rate": 10, "max_num_seqs": winner}, "energy": ENERGY | {"joules_per_request": 60}},
        {"rate_rps": 20, "knobs": {"rate": 20, "max_num_seqs": winner}, "slowness": NEAR_THE_LIMIT},
    )
    study, runs = stored_study(target, "auto", *trials, knobs=[BATCH, Dimension(name="spec_width", choices=(0, 4))])
    usual = {"baseline": 1, "baseline_at_best_load": 1, "best": 4, "proved": 3, "confirmed": True, "gain": GAIN}
    findings = usual | {"warnings": []} | findings
    best = runs[3] if findings["best"] else None
    study.row().update(baseline=runs[0], best=best, findings=findings, state=state, verdict=verdict)
    return Study.objects.get(pk=study.pk)


def squeezed(text):
    return "".join(text.split())


def test_every_format_opens_with_the_decision_and_the_figures_of_the_proved_load(gpu, operator_client):
    study = tuned_study(gpu)
    sheet = study_factsheet(study, Inputs())
    assert "| Verdict | ✓ met | ✓ met | within |" in export(sheet, "md").decode()  # In the words of the study's page.
    assert (sheet.result.run, sheet.result.verdict, sheet.proved.verdict) == (study.best_id, "inconclusive", "met")
    page = html.unescape(re.sub("<[^>]*>", "", operator_client.get(f"/factsheets/studies/{study.pk}/").text))
    wanted = (
        "Use the tuned settings: they served 4.0 times as much traffic within the SLO.",
        "max_num_seqs from 8 to 16",
        *("10.0 req/s", "2,628 EUR", "3.6 EUR an hour × 730 hours", "60.0 J"),
        "Other values of spec_width. Changes to precision or parallelism. Loads above 20.0 req/s.",
    )
    for name, text in (texts_of(sheet) | {"page": squeezed(page)}).items():
        opening, rest = text.split("TheSLOattheprovedload")
        assert [each for each in wanted if squeezed(each) not in opening] == [], name
        assert ("60.0Jperrequest" in rest, squeezed(sheet.headline) in rest) == (True, True), name
    summary = json.loads(export(sheet, "json"))["summary"]
    figures = [summary[name] for name in ("proved_load", "monthly_cost", "energy_per_request")]
    assert [(each["value"], each["unit"]) for each in figures] == [(10, "req/s"), (2628, "EUR"), (60, "J")]


@pytest.mark.parametrize(
    ("facts", "decision", "proved"),
    [
        ({"proved": None}, "Use the tuned settings: .*, though no load is proved", None),
        ({"needs_a_person": True}, "Use the tuned settings once an engineer has read the warnings", 10),
        ({"gain": GAIN | {"exceeds_noise": False}}, "Keep the current settings for now", 10),
        ({"gain": None}, "Keep the current settings for now", 10),
        ({"confirmed": False}, "Keep the current settings for now", 10),
        ({"winner": 8, "gain": None}, "Keep the current settings: nothing", 10),
        ({"best": None, "nearest": 4, "verdict": "missed"}, "Do not .*nothing that was tried meets the SLO", None),
        ({"best": None, "nearest": 4}, "Do not .*no setting was shown to meet the SLO", None),
        ({"state": "stopped"}, "Decide nothing yet", 10),
    ],
)
def test_a_studys_decision_advises_a_change_only_where_its_page_does(gpu, facts, decision, proved):
    study = tuned_study(gpu, **facts)
    summary, step = study_factsheet(study, Inputs()).summary, next_step(study)
    assert (bool(re.match(decision, summary.decision)), summary.proved_load.value) == (True, proved)
    assert summary.decision.startswith("Use") == bool(step and "flags" in step.button)


def test_a_capacity_is_planned_on_its_proved_load_and_says_what_the_budget_left_out(gpu):
    trials = ({"rate_rps": 10}, {"rate_rps": 20, "slowness": NEAR_THE_LIMIT})
    study, (_, study.best) = stored_study(gpu, "auto", *trials)
    study.findings = {"best": 2, "proved": 1, "warnings": [], "ran_out_of_time": True}
    study.ending = "The budget ran out before it could confirm a load."
    summary = study_factsheet(study, Inputs()).summary
    assert summary.decision.startswith("Plan on 10.0 req/s")
    assert (summary.not_tried[0], "before it could confirm a load" in summary.not_tried[-1]) == (
        "Other settings.",
        True,
    )


@pytest.mark.parametrize(
    ("slowness", "decision", "proved"),
    [(1, "is fit to run at 10.0 req/s", 10), (NEAR_THE_LIMIT, "not proved", None), (3, "it misses the SLO", None)],
)
def test_a_run_proves_its_load_only_if_it_met_the_slo(gpu, slowness, decision, proved):
    summary = run_factsheet(stored_run(gpu, slowness=slowness), Inputs()).summary
    assert (decision in summary.decision, summary.proved_load.value) == (True, proved)


def test_a_short_trial_that_met_the_slo_proves_nothing(gpu):
    short = tuned_study(gpu).trials.get(role="probe")
    assert (short.report["verdict"], run_factsheet(short, Inputs()).summary.proved_load.text) == ("met", "none")


def test_a_missing_price_currency_or_meter_is_said_and_never_guessed():
    run = stored_run(Target.objects.create(name="bare", url="http://a:1"), energy=None)
    summary = run_factsheet(run, Inputs()).summary
    assert (summary.monthly_cost.value, summary.monthly_cost.text) == (None, "not known")
    assert (summary.energy_per_request.value, summary.energy_per_request.text) == (None, "not measured")
    cost = run_factsheet(run, Inputs(price_per_hour=2)).summary.monthly_cost
    assert (cost.text, "The currency was not stated" in cost.basis) == ("1,460", True)


def test_a_period_with_a_missed_run_is_not_called_sound_for_its_latest(gpu):
    for slowness in (3, 1):
        stored_run(gpu, slowness=slowness)
    summary = period_factsheet(gpu, timezone.now() - timedelta(days=1), timezone.now(), Inputs()).summary
    assert summary.decision == "This deployment needs attention: 1 of its 2 runs missed the SLO."


def test_a_period_leaves_out_a_baseline_that_was_only_a_short_trial(gpu):
    benchmark = stored_run(gpu)
    study, (first, long) = stored_study(gpu, "auto", {"slowness": 3}, {"role": "baseline"})
    for baseline, runs in ((first, [benchmark.pk]), (long, [benchmark.pk, long.pk])):
        study.row().update(baseline=baseline)
        sheet = period_factsheet(gpu, timezone.now() - timedelta(days=1), timezone.now(), Inputs())
        assert ([each.run for each in sheet.period.runs], sheet.result.run, sheet.verdict) == (runs, runs[-1], "met")


def test_a_tile_words_an_unproved_trial_as_its_studys_page_does(gpu):
    def words(sheet):
        return [tile.status.text for tile in layout_of(sheet).front[0][0].blocks[0].tiles if tile.status]

    assert "within, not proved" in words(study_factsheet(tuned_study(gpu, proved=None), Inputs()))
    assert "? inconclusive" in words(run_factsheet(stored_run(gpu, slowness=NEAR_THE_LIMIT), Inputs()))


def test_a_choice_costs_all_its_replicas_and_advises_no_switch_that_is_not_proved():
    choice = stored_choice(stored("blue", "vllm serve m", DOCKER, currency="USD"), {"image": "vllm:2"})
    summary = choice_factsheet(choice, Inputs()).summary
    assert summary.decision == "Switch to blue (image=vllm:2): its answers match, and it costs 85% less."
    assert (summary.proved_load.text, summary.monthly_cost.text) == ("20.0 req/s", "4,380 USD")
    assert re.search("2 replicas and 1 spare.* 29,200 USD", summary.monthly_cost.basis)
    choice.verdict = "inconclusive"
    choice.candidates.first().study.row().update(state="failed")
    assert "row 1, which could not be measured" in choice_factsheet(choice, Inputs()).summary.not_tried[1]
    assert choice_factsheet(choice, Inputs()).summary.decision.startswith("Do not switch yet")
    choice.result["choice"] = "blue"
    assert choice_factsheet(choice, Inputs()).summary.decision.startswith("Keep blue for now")
    choice.result["choice"] = None
    summary = choice_factsheet(choice, Inputs()).summary
    assert summary.decision.startswith("Choose none")
    assert (summary.proved_load.value, summary.monthly_cost.value) == (None, None)


def test_a_shared_link_hides_the_servers_words_in_the_proof_too(gpu):
    study = tuned_study(gpu)
    proof = study.trial_named("proved")
    proof.row().update(report=proof.report | {"errors": [{"kind": "http_500", "count": 1, "example": "node3 died"}]})
    version = publish(study_factsheet(study, Inputs()), published_by="test")
    assert ("node3" in version.document, "node3" in version.shared_document) == (True, False)


def test_the_tiles_are_the_slos_own_objectives(gpu):
    run = stored_run(gpu)
    run.chunks.all().delete()
    store_records(run, records_with([[0.02] * 19 + [3]] * 400))
    run.slo_specs = ["itl:p90<=40ms", "max_itl:p95<=1s"]
    run.row().update(slo_specs=run.slo_specs, **report_fields(run, Conditions()))
    run.refresh_from_db()
    ((section,), *_) = layout_of(run_factsheet(run, Inputs())).front
    itl, longest, *others = section.blocks[0].tiles
    assert (itl.label, itl.notes, itl.status.verdict) == ("p90 ITL", ["limit 40.0 ms"], "met")
    assert (longest.label, longest.figure, longest.status.verdict) == ("p95 longest gap", "3,000 ms", "missed")
    assert [each.label for each in others] == ["Goodput", "Attainment"]


def test_the_command_and_the_hashes_are_on_the_last_page_alone(gpu):
    sheet = study_factsheet(tuned_study(gpu), Inputs())
    *pages, last = (squeezed(page.extract_text()) for page in pdf_pages(sheet))
    for each in (squeezed(sheet.command), sheet.result.records_sha256, sheet.proved.records_sha256):
        assert (each in last, each in "".join(pages)) == (True, False)


@pytest.fixture
def released():
    document = RELEASED.read_text()
    return Version.objects.create(number=1, simulated=True, document=document, shared_document=document)


def test_a_version_published_by_the_first_release_keeps_its_bytes_and_its_hash(released, operator_client):
    stored_bytes = RELEASED.read_bytes()
    assert operator_client.get(released.get_absolute_url(), {"format": "json"}).content == stored_bytes
    assert Api().send(f"GET /factsheets/{released.pk}").content == stored_bytes
    (written,) = Api(Role.VIEWER).command("factsheet", f"--published={released.pk}", "--format=json").json()["output"]
    assert base64.b64decode(written["data"]) == stored_bytes
    assert hashlib.sha256(stored_bytes).hexdigest() in operator_client.get(released.get_absolute_url()).text


def test_a_version_published_by_the_first_release_says_what_it_said_and_no_more(released, operator_client):
    sheet = released.sheet()
    then, now = RELEASED.with_suffix(".md").read_text(), export(sheet, "md").decode()

    def figures(text):
        return set(re.findall(r"\d[\d,]*(?:\.\d+)?(?: ms| req/s| J|%)?", text))

    def sentences(text):
        return {line for line in text.splitlines() if line.endswith((".", "**"))}

    def words(text):
        return set(re.findall("[a-z]{2,}", text.lower()))

    assert now.startswith(then.partition("| Goodput |")[0])  # The same title, verdict and remarks open it.
    assert figures(now) == figures(then)
    assert sentences(then) <= sentences(now)
    assert words(now) - words(then) == {"page", "sent", "check"}  # Of a caption, a tile and a heading.
    page = squeezed(html.unescape(operator_client.get(released.get_absolute_url()).text))
    for name, text in (texts_of(sheet) | {"page": page}).items():
        said = (sheet.headline, *sheet.remarks, sheet.command, sheet.result.records_sha256, sheet.before.records_sha256)
        assert [each for each in said if squeezed(each) not in text] == [], name
        assert re.findall("proved|monthly|nottried", text.lower()) == [], name


def test_the_proof_is_named_as_on_the_studys_page_and_a_calibration_tries_no_load(gpu):
    study = tuned_study(gpu)
    glimpse = study.trials.get(number=2)
    glimpse.load_snapshot["rate_rps"], glimpse.report["requests"]["unfinished"] = 90, 5
    glimpse.save()
    summary = study_factsheet(study, Inputs()).summary
    assert summary.proved_load.basis.startswith(f"Trial 3 (run {study.trial_named('proved').pk}) met")
    assert "Loads above 20.0 req/s." in summary.not_tried


def test_a_load_that_was_proved_on_even_arrivals_says_so(gpu):
    study = tuned_study(gpu)
    assert "evenly" not in study_factsheet(study, Inputs()).summary.proved_load.basis
    proof = study.trial_named("proved")
    proof.row().update(load_snapshot=proof.load_snapshot | {"arrivals": "constant"})
    assert "evenly spaced" in study_factsheet(study, Inputs()).summary.proved_load.basis


def test_two_versions_are_compared_by_the_figures_of_their_first_pages(gpu):
    sheet = study_factsheet(tuned_study(gpu), Inputs())
    figures = {row[0].text: row[1].text for row in compared_versions(sheet, sheet, ("One", "Two"))[0].rows}
    assert figures["Energy per request"] == sheet.summary.energy_per_request.text == "60.0 J"
