import hashlib
import html
import io
import json
import re
from datetime import timedelta
from pathlib import Path

import jsonschema
import msgspec
import numpy as np
import pytest
from django.utils import timezone
from markdown_it import MarkdownIt
from pypdf import PdfReader

from benchmarks.engines.command import parse_command
from benchmarks.errors import BadInput
from benchmarks.files.options import ReadOptions
from benchmarks.records import Records
from benchmarks.reports.conditions import Conditions
from benchmarks.slo import parse_slo
from benchmarks.units import format_ms
from benchmarks.workloads.spec import Load, Workload
from console.core.secrets import Secrets
from console.factsheets import services
from console.factsheets.builders import period_factsheet, run_factsheet, study_factsheet
from console.factsheets.document import json_schema, read_factsheet
from console.factsheets.exports import export
from console.factsheets.inputs import Inputs
from console.factsheets.models import FormerSecret, Version
from console.factsheets.repeat_command import run_command
from console.runs.models import Run
from console.runs.records import export_run, report_fields, store_records
from console.runs.services import load_job_fields
from console.studies.models import Study
from console.targets.models import Target
from console.workloads.services import store_file
from tests.support.stalling import records_with
from tuner.plan import StudyPlan
from tuner.space import Dimension

DOCS = Path(__file__).parents[2] / "docs"
SLO = parse_slo(["e2e:p99<=2s"])
BATCH = Dimension(name="max_num_seqs", choices=(8, 16))
ENERGY = {
    **{"source": "measured", "mean_watts": 412.0, "uncertainty": 0.02, "idle_watts": 71.5},
    **{"joules_per_request": 41.2, "joules_per_output_token": 0.644, "joules_per_good_request": 41.9},
    "wh_per_1000_requests": 11.44,
}
HOSTILE = '<script>x()</script> #panic("x") *b* _i_ `c` $a$ [l](http://a.b) | @r \\ &amp; = 日本語 Привет Ελλάδα'


@pytest.fixture
def gpu():
    return Target.objects.create(
        name="prod", url="http://gpu-7:8000", gpu_model="H100", price_per_hour=3.6, grid_g_per_kwh=400, pue=1.25
    )


def stored_run(target, *, slowness=1.0, late_cohort=False, cohort="free", energy=ENERGY, rate_rps=10, **fields):
    count, rng = 1200, np.random.default_rng(1)
    outputs, is_free = rng.integers(16, 113, count), np.arange(count) % 4 == 0
    ttft_s = rng.uniform(0.05, 0.3, count) + 3 * (late_cohort & is_free & (rng.random(count) < 0.2))
    records = Records.from_columns(
        labels=("", "paid", cohort),
        due_s=np.arange(count) / rate_rps,
        ttft_s=ttft_s,
        e2e_s=ttft_s + outputs * 0.012 * slowness,
        prompt_tokens=rng.integers(50, 900, count),
        output_tokens=outputs,
        cohort=1 + is_free,
    )
    run = Run.objects.create(
        **load_job_fields(target, SLO, Workload()),
        **{"state": "completed", "started_at": timezone.now(), "server": {"model": "llama", "engine": "vllm"}} | fields,
        load_snapshot=msgspec.to_builtins(Load(rate_rps=rate_rps, requests=count)),
    )
    store_records(run, records)
    reported = report_fields(run, Conditions())
    reported["report"]["energy"] = energy
    run.row().update(**reported)
    return Run.objects.get(pk=run.pk)


def stored_study(target, strategy, *trials, knobs=()):
    plan = StudyPlan(
        strategy=strategy,
        space=(Dimension(name="rate", choices=(5, 10, 20)), *knobs),
        start={"rate": 5},
        slo=SLO,
        load=Load(duration_s=30),
        restarts_engine=False,
    )
    fields = {"state": "completed", "plan_snapshot": msgspec.to_builtins(plan), "verdict": "met"}
    study = Study.objects.create(**load_job_fields(target, SLO, Workload()), **fields)
    return study, [stored_run(target, study=study, number=n, counts=True, **each) for n, each in enumerate(trials, 1)]


def pdf_pages(sheet, paper="a4"):
    return PdfReader(io.BytesIO(export(sheet, "pdf", paper=paper))).pages


def texts_of(sheet):
    """What a reader sees in each printed format, with no white space."""
    markup = {
        "html": re.sub("<style.*?</style>", "", export(sheet, "html").decode(), flags=re.DOTALL),
        "md": MarkdownIt("commonmark").enable(["table", "strikethrough"]).render(export(sheet, "md").decode()),
    }
    texts = {name: html.unescape(re.sub("<[^>]*>", "", text)) for name, text in markup.items()}
    texts["pdf"] = "".join(page.extract_text() for page in pdf_pages(sheet))
    return {name: "".join(text.split()) for name, text in texts.items()}


def test_every_format_carries_the_reports_numbers(gpu, operator_client):
    run = stored_run(gpu, late_cohort=True)
    sheet, report = run_factsheet(run, Inputs()), run.report
    result = json.loads(export(sheet, "json"))["result"]
    figures = [(metric, name) for metric in ("ttft", "tpot", "e2e") for name in ("p50", "p95", "p99")]
    latencies = {each["metric"]: each for each in result["latencies"]}
    assert all(latencies[metric][f"{name}_ms"]["value"] == report[f"{metric}_ms"][name] for metric, name in figures)
    assert (result["goodput_rps"]["value"], result["attainment"]) == (report["goodput_rps"], report["attainment"])
    assert result["carbon"]["g_per_1000_requests"] == pytest.approx(41.2 / 3600 * 400 * 1.25)
    assert result["cost"]["per_million_output_tokens"] == pytest.approx(1000 / report["output_tokens_per_s"])
    wanted = [
        *(format_ms(report[f"{metric}_ms"][name]) for metric, name in figures),
        *(f"{report['goodput_rps']:.2f} req/s", "41.2 J", "41.9 J", "0.644 J", "11.4 Wh", "412 W ±2%", "71.5 W"),
        *("5.72 g", f"{result['cost']['per_million_output_tokens']:.2f} per million", result["records_sha256"]),
    ]
    page = "".join(html.unescape(operator_client.get(f"/factsheets/runs/{run.pk}/").text).split())
    for name, text in (texts_of(sheet) | {"page": page}).items():
        assert [each for each in wanted if "".join(each.split()) not in text] == [], name


def test_the_html_file_carries_the_styles_of_its_tables(gpu):
    assert ".number {" in export(run_factsheet(stored_run(gpu), Inputs()), "html").decode()


def test_the_hash_is_that_of_the_exported_records(gpu):
    run = stored_run(gpu)
    assert (
        run_factsheet(run, Inputs()).result.records_sha256
        == hashlib.sha256(b"".join(export_run(run, "csv"))).hexdigest()
    )


def test_what_was_not_measured_says_so_and_is_never_zero(gpu):
    sheet = run_factsheet(stored_run(Target.objects.create(name="bare", url="http://a:1"), energy=None), Inputs())
    assert (sheet.result.energy, sheet.result.carbon, sheet.result.cost) == (None, None, None)
    assert {"energy", "carbon", "cost", "the load at which the SLO breaks"} < set(sheet.not_measured)
    assert all("Energyperrequest" in text and "notmeasured" in text for text in texts_of(sheet).values())


def test_fairness_names_the_worst_served_group_and_whether_chance_explains_it(gpu):
    unfair, fair = (
        run_factsheet(stored_run(gpu, late_cohort=late), Inputs()).result.fairness for late in (True, False)
    )
    assert (unfair.worst.by, unfair.worst.label, unfair.gap_exceeds_noise) == ("cohort", "free", True)
    assert (fair.worst.by, fair.gap_exceeds_noise) == ("output_tokens", False)


def test_what_users_typed_stays_text_in_every_format(gpu):
    run = stored_run(gpu, late_cohort=True, cohort="=a|<b>", server={"model": "<i>m</i>\x1b#box[]"})
    sheet = run_factsheet(run, Inputs(intended_use=HOSTILE, limits="1. - one\n# two\n\n```\n1. three"))
    for name, text in texts_of(sheet).items():
        typed = (HOSTILE, "cohort =a|<b>", "<i>m</i>#box[]", "1. - one # two ``` 1. three")
        assert [each for each in typed if "".join(each.split()) not in text] == [], name
    assert not re.search("<script|<link|src=|url\\(", export(sheet, "html").decode())


@pytest.mark.slow
@pytest.mark.parametrize(("paper", "height_pt"), [("a4", 842), ("letter", 792)])
def test_the_pdfs_first_page_stands_alone_however_much_there_is(gpu, paper, height_pt):
    run = stored_run(gpu)
    run.report["warnings"] = [{"code": "long", "message": "A long warning. " * 40}] * 6
    run.report["objectives"] *= 12
    run.report |= dict.fromkeys(("itl_ms", "max_itl_ms"), run.report["tpot_ms"])
    run.charts["distribution"] |= dict.fromkeys(("itl", "max_itl"), run.charts["distribution"]["tpot"])
    shares = dict.fromkeys(("hit_rate", "reusable_share", "reachable_share"), 0.4321)
    run.report["prefix_cache"] = shares | {"hit_rate_source": "server_metrics", "block_tokens": 128}
    first, *rest = pdf_pages(run_factsheet(run, Inputs(intended_use="word " * 700 + "END", limits="x" * 4000)), paper)
    headings = ("What", "Reliability", "Performance", "Fairness", "Sustainability and cost", "Evidence", "Not tried")
    assert all(heading in first.extract_text() for heading in headings)
    assert "END" in "".join(page.extract_text() for page in rest)
    assert (round(first.mediabox.height), list(first.images)) == (height_pt, [])


def test_the_json_follows_the_published_schema(gpu, client):
    schema = client.get("/factsheets/schema/1.json").json()
    assert schema == json_schema() == json.loads((DOCS / "factsheet-1.schema.json").read_text())
    document = json.loads(export(run_factsheet(stored_run(gpu), Inputs()), "json"))
    jsonschema.validate(document, schema)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(document | {"verdict": "fine"}, schema)


def test_a_stored_factsheet_of_format_1_opens_and_a_newer_one_is_refused():
    stored = (Path(__file__).parent / "factsheet-format-1.json").read_text()
    assert "Before and after" in export(read_factsheet(stored), "md").decode()
    with pytest.raises(BadInput, match="newer tailtuner"):
        read_factsheet(stored.replace('"format": 1', '"format": 2'))


def test_a_studys_factsheet_has_before_and_after_and_the_load_that_breaks_the_slo(gpu):
    trials = ({"rate_rps": 5}, {"rate_rps": 10}, {"rate_rps": 20, "slowness": 3})
    study, (study.baseline, study.best, broken) = stored_study(gpu, "grid", *trials, knobs=[BATCH])
    sheet = study_factsheet(study, Inputs())
    assert (sheet.before.run, sheet.result.run) == (study.baseline.pk, study.best.pk)
    assert (sheet.breaking_point.held.load, sheet.breaking_point.broke.run) == (10, broken.pk)
    assert re.search(
        r"\| Goodput \| [45].\d\d req/s \| 9.\d\d req/s \| .*beyond the noise", export(sheet, "md").decode()
    )
    assert sheet.command.startswith("tailtuner tune --url http://gpu-7:8000")


def test_a_short_look_of_auto_is_not_cited_as_a_load_that_held(gpu):
    trials = ({"rate_rps": 12}, {"rate_rps": 20, "role": "probe"}, {"rate_rps": 10, "role": "confirmation"})
    study, (study.baseline, _, study.best) = stored_study(gpu, "auto", *trials)
    assert study_factsheet(study, Inputs()).breaking_point.held.run == study.best.pk


def test_a_capacitys_factsheet_claims_no_gain(gpu):
    study, (study.baseline, study.best) = stored_study(gpu, "grid", {"rate_rps": 5}, {"rate_rps": 10})
    sheet = study_factsheet(study, Inputs())
    assert (sheet.before, "efore" in export(sheet, "md").decode()) == (None, False)


def test_a_run_takes_its_breaking_point_only_from_a_sweep_of_the_same_server(gpu):
    stored_study(gpu, "sweep", {"rate_rps": 10}, {"rate_rps": 20, "slowness": 3})
    assert run_factsheet(stored_run(gpu), Inputs()).breaking_point.broke.load == 20
    assert run_factsheet(stored_run(gpu, server={"model": "other"}), Inputs()).breaking_point is None


def test_a_period_is_as_bad_as_its_worst_run_and_leaves_out_experiments(gpu):
    now = timezone.now()
    for days, slowness in ((40, 3), (9, 3), (2, 1)):
        latest = stored_run(gpu, slowness=slowness, started_at=now - timedelta(days=days))
    stored_study(gpu, "grid", {"slowness": 3})
    sheet = period_factsheet(gpu, now - timedelta(days=30), timezone.now(), Inputs())
    assert ([each.verdict for each in sheet.period.runs], sheet.verdict) == (["missed", "met"], "missed")
    assert (sheet.result.run, "Overtheperiod" in texts_of(sheet)["pdf"]) == (latest.pk, True)
    with pytest.raises(BadInput, match="no completed run"):
        period_factsheet(gpu, now - timedelta(days=1), now, Inputs())


def test_a_published_version_outlives_edits_and_deletions(gpu, operator_client):
    run = stored_run(gpu)
    address = operator_client.post(f"/factsheets/runs/{run.pk}/?intended_use=Support").url
    frozen = [operator_client.get(address, {"format": each}).content for each in ("json", "md", "html")]
    assert (json.loads(frozen[0])["version"], b"Support" in frozen[1]) == (1, True)
    assert (
        json.loads(
            operator_client.get(operator_client.post(f"/factsheets/runs/{run.pk}/").url + "?format=json").content
        )["version"]
        == 2
    )
    run.delete()
    gpu.delete()
    assert [operator_client.get(address, {"format": each}).content for each in ("json", "md", "html")] == frozen
    with pytest.raises(TypeError, match="never changes"):
        Version.objects.first().save()


def test_two_versions_are_compared_with_their_noise(gpu, operator_client):
    sheets = (run_factsheet(stored_run(gpu, slowness=each), Inputs(model_revision=f"r{each}")) for each in (1, 3))
    first, second = (services.publish(sheet, published_by="test").pk for sheet in sheets)
    figures, conditions = operator_client.get("/factsheets/compare/", {"version": [second, first]}).context["tables"]
    changes = {row[0].text: row[-1].text for row in figures.rows + conditions.rows}
    assert "beyond the noise" in changes["p99 e2e"]
    assert (changes["p99 TTFT"], changes["Revision"], changes["Load"]) == ("+0.0%, within the noise", "changed", "")
    assert operator_client.get("/factsheets/compare/", {"version": first}).url == "/factsheets/"


def test_a_shared_link_needs_no_login_hides_what_is_private_and_can_be_revoked(operator_client):
    command = msgspec.to_builtins(parse_command("vllm serve /srv/private/llama --download-dir /mnt/weights")[0])
    sealed = Secrets(api_key="sk-typed-by-mistake", headers={"X-Tenant": "99", "Authorization": "Bearer t0ken"}).seal()
    target = Target.objects.create(
        name="gpu-9", command=command, power_url="http://meter:9400/metrics", sealed_secrets=sealed
    )
    run = stored_run(target, server={"model": "/srv/private/llama"})
    run.report["warnings"] = [{"code": "energy_gaps", "message": "The meter at http://meter:9400/metrics failed."}]
    run.report["errors"] = [{"kind": "http_500", "count": 1, "example": "worker node3 died"}]
    note = "Runs on gpu-9, db.corp.example.com and 10.1.2.3 with sk-typed-by-mistake, for support."
    note += " Also t0ken at box7.internal. It is up 99 days in 100."
    version = services.publish(run_factsheet(run, Inputs(intended_use=note)), published_by="carol")
    operator_client.post(f"/factsheets/{version.pk}/share/")
    link, visitor = version.links.get(), type(operator_client)()
    private = ("gpu-9", "srv", "weights", "vllm serve", "9400", "node3", "corp", "10.1.2", "sk-typed", "carol")
    private += ("t0ken", "box7")
    assert "up 99 days" in version.shared_document
    for file_format in ("", "html", "json", "md", "pdf"):
        content = visitor.get(link.get_absolute_url(), {"format": file_format}).content
        is_pdf = file_format == "pdf"
        text = (
            "".join(page.extract_text() for page in PdfReader(io.BytesIO(content)).pages)
            if is_pdf
            else content.decode()
        )
        assert ([word for word in private if word in text], "llama" in text, "support" in text) == ([], True, True)
    assert visitor.post(link.get_absolute_url()).status_code == 405
    assert visitor.get(version.get_absolute_url()).status_code == 302
    operator_client.post(f"/factsheets/links/{link.pk}/revoke/")
    assert visitor.get(link.get_absolute_url()).status_code == 404


def test_a_bad_input_is_shown_beside_its_field_and_publishes_nothing(gpu, operator_client):
    response = operator_client.post(f"/factsheets/runs/{stored_run(gpu).pk}/?pue=0.5&limits=kept")
    assert ("from 1 to 5" in response.context["form"].errors["pue"][0], "kept" in response.text) == (True, True)
    assert not Version.objects.exists()


def shared_sheet(run, **inputs):
    return services.publish(run_factsheet(run, Inputs(**inputs)), published_by="ada").sheet(shared=True)


def test_a_shared_note_loses_keys_that_were_replaced_or_are_anothers(gpu):
    gpu.sealed_secrets, gpu.limits = Secrets(api_key="old pass/word").seal(), "The key is (old pass/word)."
    gpu.save()
    gpu.sealed_secrets = Secrets(api_key="new-password").seal()
    gpu.save()
    Target.objects.create(name="gone", sealed_secrets=Secrets(headers={"X-Key": "gone-key"}).seal()).delete()
    Target.objects.create(name="other", sealed_secrets=Secrets(api_key="others-key").seal())
    unknown = "sk-never-stored-1 and 9f8e7d6c5b4a39281706f5e4d3c2b1a0"
    subject = shared_sheet(stored_run(gpu), intended_use=f"gone-key, key=others-key, {unknown}.").subject
    assert subject.limits == "The key is ([withheld])."
    assert subject.intended_use == "[withheld], key=[withheld], [withheld] and [withheld]."
    assert "pass" not in str(list(FormerSecret.objects.values()))


@pytest.mark.parametrize("model", ["meta-llama/llama-3.1-8b", "us.meta.llama", "mistral-v0.2.q4.gguf", "gpu-7"])
def test_a_shared_factsheet_keeps_the_names_of_its_model_and_of_products(gpu, model):
    gpu.name, revision = "llama-3.1-8b", "0e9e39f249a16976918f6564b8830bc894c89659"
    gpu.save()
    note = f"{model} at {revision} behind ASP.NET, on db.example.net and http://gpu-7:8000."
    run = stored_run(gpu, server={"model": model, "engine": "vllm", "version": "0.10.1.1"})
    subject = shared_sheet(run, limits=note, model_revision=revision).subject
    assert (subject.model, subject.engine_version, subject.revision) == (model, "0.10.1.1", revision)
    assert subject.limits == f"{model} at {revision} behind ASP.NET, on [withheld] and [withheld]."


def test_a_shared_factsheet_keeps_plain_words_and_a_model_that_its_host_is_named_after(gpu):
    secrets = Secrets(headers={"X-Env": "production", "X-Api-Key": "hush"}).with_urls("http://meter/?format=text")
    gpu.url, gpu.sealed_secrets = "http://qwen:8000", secrets.seal()
    gpu.save()
    note = "For production text, with Bearer authentication and hf_transfer."
    run = stored_run(gpu, server={"model": "Qwen/Qwen3-8B", "model_source": "models.corp.example/qwen3"})
    subject = shared_sheet(run, intended_use=note, limits="Use hush at qwen:8000.").subject
    assert (subject.model, subject.model_source) == ("Qwen/Qwen3-8B", "[withheld]/qwen3")
    assert (subject.intended_use, subject.limits) == (note, "Use [withheld] at [withheld].")


def test_publish_takes_the_notes_as_they_are_typed(operator_client, gpu):
    operator_client.post(f"/factsheets/runs/{stored_run(gpu).pk}/?limits=applied&pue=2", {"limits": "typed since"})
    sheet = Version.objects.get().sheet()
    assert (sheet.subject.limits, sheet.result.carbon.pue) == ("typed since", 2)


def test_gaps_sessions_and_the_hit_rate_are_on_the_sheet_and_the_page_or_said_to_be_unmeasured(gpu, operator_client):
    run, turns = stored_run(gpu), np.arange(400) % 2 + 1
    assert "stalls within replies (ITL)" in run_factsheet(run, Inputs()).not_measured
    assert '<td class="number" colspan="6">not measured' in operator_client.get(run.get_absolute_url()).text

    gaps_s = np.full((400, 20), 0.02)
    gaps_s[:, 7] = 3
    sessions = {"session": np.arange(400) // 2 + 1, "turn": turns, "turns": 2}
    reuse = {"prompt_tokens": 100 * turns, "reusable_tokens": 150 * (turns - 1), "cached_tokens": 120 * (turns - 1)}
    run.chunks.all().delete()
    store_records(run, records_with(gaps_s, **sessions, **reuse))
    run.row().update(**report_fields(run, Conditions()))
    run.refresh_from_db()
    sheet, page = run_factsheet(run, Inputs()), html.unescape(operator_client.get(run.get_absolute_url()).text)
    assert sheet.result.latency("max_itl").p50_ms.value == pytest.approx(3000)
    assert len(pdf_pages(sheet)[0].extract_text().split("Prefix cache")) == 2
    for text in [*texts_of(sheet).values(), "".join(page.split())]:
        for words in ("Hit rate 40% of prompt tokens; 50% were reusable", "400 of 400 replies stalled", "200 began"):
            assert "".join(words.split()) in text


def test_the_command_that_repeats_a_run_reads_its_trace_in_the_same_way(gpu):
    trace = io.BytesIO(b"time,prompt_tokens,output_tokens\n0,8,4\n5,8,4\n")
    file = store_file(trace, name="day.csv", expect="trace", options=ReadOptions(time_unit="ms"))[0]
    run = stored_run(gpu)
    run.workload_snapshot = msgspec.to_builtins(Workload(file=file))
    assert "--trace day.csv --time-unit ms" in run_command(run)
