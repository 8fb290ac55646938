import json
import math
import re
import time
from datetime import timedelta

import msgspec
import pytest
from django.test import Client
from django.utils import timezone

from console.accounts.roles import Role, acting_as, command_line_actor
from console.audit.models import Entry
from console.core.secrets import Secrets
from console.gateways import services
from console.gateways.expiry import RULES
from console.gateways.models import Gateway, Preview
from console.gateways.sync import sync
from console.gateways.traffic import store_batch
from console.jobs.models import Event
from console.jobs.services import execute
from console.retention.services import expire, forget_unused_files
from console.settings_file.services import export_yaml, load_yaml
from console.targets.models import Target
from console.workloads.models import StoredFile
from gateway.cache_settings import KEY_VARIABLE
from gateway.records import InstanceReport, Record
from tests.support.api import Api
from tests.support.embedders import Embedder
from tests.support.scripted_server import steady, whole_reply

SEMANTIC = {"match": "semantic", "embeddings_url": "http://127.0.0.1:3", "embeddings_model": "e"}


@pytest.fixture
def gateway():
    gateway = Gateway.objects.create(name="chat")
    services.set_members(gateway, [Target.objects.create(name="blue", url="http://127.0.0.1:1")])
    return gateway


def told():
    return sync(Gateway.objects.get(), InstanceReport(instance="a", clock_s=time.time())).settings


def preview_command(api, url, prompts, *flags, **options):
    arguments = ["preview-cache", "--url", url, "--prompts", "p.jsonl", "--output-tokens", "3", *flags]
    lines = "".join(json.dumps({"prompt": each}) + "\n" for each in prompts).encode()
    return api.command(*arguments, files={"p.jsonl": lines}, **options).json(), arguments


def test_only_an_admin_sets_the_cache_and_only_its_instances_learn_the_key(gateway, operator_client):
    assert "cache" not in told()
    admin, path, form = Api(), f"/gateways/{gateway.pk}/cache/", SEMANTIC | {"embeddings_key": "sk-embed"}
    assert operator_client.post(path, form).status_code == 403
    assert Api(Role.OPERATOR).refusal("PUT /gateway-caches/chat", form)[0] == 403
    (client := Client()).force_login(admin.user)
    assert "Give its URL" in client.post(path, {"match": "semantic"}).text
    page = client.post(path, form | {"cache_age_s": "2m"}, follow=True).text

    assert told()["cache"].items() >= (form | {"cache_age_s": 120}).items()
    assert "http://127.0.0.1:3" in page
    seen = [
        page,
        client.get(path).text,
        admin("GET /gateways/chat"),
        *Entry.objects.values(),
        *Gateway.objects.values(),
    ]
    assert "sk-embed" not in str(seen)


def test_the_key_stays_with_its_url(gateway):
    api = Api()
    for body, key in [({"embeddings_key": "k"}, "k"), ({}, "k"), ({"embeddings_url": "http://127.0.0.1:4"}, "")]:
        api("PUT /gateway-caches/chat", SEMANTIC | body)
        assert told()["cache"]["embeddings_key"] == key
    assert api.refusal("PUT /gateway-caches/chat", {"least_similarity": 0.1}) == (400, "least_similarity")


def test_an_embeddings_url_passes_the_address_check(gateway, monkeypatch):
    monkeypatch.setattr("benchmarks.addresses.is_forbidden", lambda address: address == "127.0.0.1")
    assert Api().refusal("PUT /gateway-caches/chat", SEMANTIC) == (400, "embeddings_url")


def test_the_secrets_that_stored_studies_have_a_digest_of_are_encoded_as_before():
    assert b"embeddings" not in msgspec.json.encode(Secrets())


def test_the_settings_file_holds_the_cache_without_its_key(gateway):
    wanted = services.save_cache(gateway, SEMANTIC | {"embeddings_key": "sk-embed", "cache_age_s": 60.0}).cache_settings
    with acting_as(command_line_actor()):
        text = export_yaml()
        assert ("sk-embed" in text, load_yaml(text, secrets={})) == (False, [])
        services.save_cache(gateway, {})
        load_yaml(text, secrets={re.search(r"TAILTUNER_SECRET\w+", text)[0]: "sk-embed"})
    assert Gateway.objects.get().cache_settings == wanted


def test_the_page_counts_hits_and_keeps_them_out_of_the_latencies(gateway, operator_client):
    usual = {"start_s": time.time() - 9, "prompt_tokens": 5}
    store_batch(gateway, [Record(**usual, e2e_s=2, cache="miss"), *[Record(**usual, e2e_s=0.001, cache="hit")] * 3])
    page = operator_client.get(gateway.get_absolute_url())
    assert "Of 4 requests, 3 hit (75%)" in page.text
    assert page.context["report"]["e2e_ms"]["p50"] == 2000


def test_a_preview_refuses_what_would_give_a_wrong_hit_rate(operator_client, chosen):
    form = chosen | {"rate_rps": 5, "match": "exact"}
    assert "Only real prompts" in operator_client.post("/gateways/previews/new/", form).text
    api, flags = Api(), ["--rate", "5", "--cache", "exact"]
    for given, complaint in [
        (flags[2:], "--rate"),
        (flags[:2], "--cache"),
        ([*flags, "--output-tokens", "3..9"], "one"),
    ]:
        answer, _ = preview_command(api, "http://127.0.0.1:1", ["hi"], *given)
        assert (answer["status"], complaint in str(answer["output"])) == (2, True)


@pytest.mark.slow
def test_a_preview_sends_the_prompts_in_order_with_the_cache_and_without(serve, operator_client):
    prompts = ["hi", "bye", "hi", "<b>hello</b>", "hey", "hi"]
    server, api = serve(steady(ttft_s=0.05)), Api(Role.OPERATOR)
    embedder = Embedder({"hi": 0, "<b>hello</b>": math.acos(0.955), "hey": -math.acos(0.93)})
    flags = ["--rate", "3", "--arrivals", "constant", "--cache", "semantic", "--least-similarity", "0.95"]
    flags += ["--embeddings-url", embedder.url, "--embeddings-model", "e", "--embeddings-timeout", "5s"]
    started, arguments = preview_command(api, server.url, prompts, *flags, variables={KEY_VARIABLE: "sk-embed"})
    assert execute(Preview.objects.get())
    embedder.close()

    job = Preview.objects.get()
    assert (job.error, job.sealed_secrets, embedder.asked[0][1]["authorization"]) == ("", "", "Bearer sk-embed")
    assert [each.prompt for each in server.requests] == ["hi", "bye", "hey", *prompts]
    assert (job.result["hit_rate"], job.result["exact_hit_rate"]) == (3 / 6, 2 / 6)
    assert job.result["possible_hit_rate"] == 3 / 6
    assert job.result["pairs"] == [{"similarity": pytest.approx(0.955), "asked": "<b>hello</b>", "answered": "hi"}]
    assert job.result["with_cache"]["ttft_ms"]["count"] == job.result["without_cache"]["ttft_ms"]["count"] == 6
    page = operator_client.get(job.get_absolute_url()).text
    printed = api("POST /commands/continue", {"arguments": arguments, "subject": started["subject"]})
    for words in ("Latencies are measured", "p99 TTFT", "p99 e2e went from", "too few requests to tell"):
        assert words in page
        assert words in str(printed)
    assert "&lt;b&gt;hello" in page
    assert job.get_absolute_url() in operator_client.get("/gateways/").text


@pytest.mark.slow
def test_prompts_whose_embeddings_came_too_late_for_the_replay_are_still_matched_for_the_pairs(serve):
    embedder = Embedder({}, steps=[0.02, whole_reply(200, {"data": [{"embedding": [1, 0]}]})])
    flags = ["--rate", "50", "--cache", "semantic", "--embeddings-url", embedder.url, "--embeddings-model", "e"]
    preview_command(Api(), serve().url, ["Hi", "hi"], *flags, "--embeddings-timeout", "1ms")
    execute(Preview.objects.get())
    embedder.close()
    result = Preview.objects.get().result
    assert (result["lookups"], result["pairs"][0]["answered"]) == ({"miss; embeddings=failed": 2}, "Hi")


def test_a_preview_ends_before_any_load_if_there_are_no_embeddings(serve):
    server = serve()
    flags = ["--rate", "3", "--cache", "semantic", "--embeddings-url", server.url, "--embeddings-model", "e"]
    preview_command(Api(), server.url, ["hi"], *flags)
    StoredFile.objects.update(stored_at=(long_ago := timezone.now() - timedelta(days=8)))
    forget_unused_files()  # While it waits, it keeps its prompts.
    execute(Preview.objects.get())
    assert ("gave no embedding (status 404)" in Preview.objects.get().error, server.requests) == (True, [])
    Preview.objects.update(ended_at=long_ago)
    expire(*RULES)
    assert (Preview.objects.count(), Event.objects.count()) == (0, 0)
