import pytest
from django.db import connection

from benchmarks.errors import BadInput
from benchmarks.launchers.address import free_port
from benchmarks.workloads.spec import Load
from console.accounts.roles import Role
from console.core.secrets import Secrets
from console.jobs.services import execute, find_job
from console.runs.services import start_run
from console.targets.models import Check, Target
from tests.support.api import Api
from tests.support.emulators import EMULATOR
from tests.support.measuring import SHORT
from tests.support.meters import TRITON, exporter
from tests.support.scripted_server import whole_reply

FORM = {"name": "gpu", "start_timeout_s": 30, "access": "attached", "address": "gpu-host:8000/v1"}
MANAGED = FORM | {"access": "managed", "launch": f"{EMULATOR} --api-key sk-in-command"}


def page_after_check(client, target):
    client.post(f"/targets/{target.pk}/check/")
    execute(Check.objects.first())
    return client.get(target.get_absolute_url()).text


def everything_stored():
    with connection.cursor() as cursor:
        return str(
            [cursor.execute(f"SELECT * FROM {name}").fetchall() for name in connection.introspection.table_names()]
        )


def test_a_key_is_encrypted_never_shown_and_kept_through_an_edit(admin_client):
    admin_client.post("/targets/new/", FORM | {"api_key": "sk-typed"})
    target = Target.objects.get()
    admin_client.post(f"/targets/{target.pk}/edit/", FORM | {"gpu_count": 4})
    target.refresh_from_db()
    assert (target.url, target.gpu_count) == ("http://gpu-host:8000", 4)
    assert Secrets.unseal(target.sealed_secrets).api_key == "sk-typed"
    assert "sk-typed" not in everything_stored() + admin_client.get(f"/targets/{target.pk}/edit/").text


def test_a_key_does_not_follow_a_changed_url(admin_client):
    admin_client.post("/targets/new/", FORM | {"api_key": "sk-typed"})
    admin_client.post(f"/targets/{Target.objects.get().pk}/edit/", FORM | {"address": "other-host:8000"})
    assert Target.objects.get().sealed_secrets == ""


def test_a_meters_query_is_shown_to_nobody_and_kept_only_for_its_own_address(admin_client):
    admin_client.post("/targets/new/", FORM | {"power_url": "127.0.0.1:2/metrics?token=hush"})
    target, shown = Target.objects.get(), "http://127.0.0.1:2/metrics?…"
    edit = f"/targets/{target.pk}/edit/"
    for page in (target.get_absolute_url(), edit):
        assert [word in admin_client.get(page).text for word in (shown, "hush")] == [True, False]
    assert Api(Role.VIEWER)("GET /targets/gpu")["power_url"] == shown
    assert admin_client.post(edit, FORM | {"power_url": shown}).status_code == 302
    assert "Give it again" in admin_client.post(edit, FORM | {"power_url": shown.replace(":2", ":3")}).text
    assert Secrets.unseal(Target.objects.get().sealed_secrets).urls == {shown: "http://127.0.0.1:2/metrics?token=hush"}
    assert "hush" not in everything_stored()
    admin_client.post(edit, FORM)
    assert Target.objects.get().sealed_secrets == ""


def test_finding_a_capacity_uses_a_typed_key_for_that_study_only(admin_client, chosen, serve):
    form = chosen | {"target": "new", "new_target-url": f"{serve().url}/v1"}
    Target.objects.all().delete()
    for key in ("sk-working", "sk-mistyped", ""):
        assert admin_client.post("/studies/capacity/", form | {"new_target-api_key": key}).status_code == 302
    assert Secrets.unseal(Target.objects.get().sealed_secrets).api_key == "sk-working"
    keys = [study.secrets.api_key for study in Target.objects.get().study_set.order_by("pk")]
    assert keys == ["sk-working", "sk-mistyped", "sk-working"]


@pytest.mark.parametrize("first_key", ["sk-mistyped", ""])
def test_finding_a_capacity_stores_no_target_with_a_key_that_its_server_refuses(admin_client, chosen, serve, first_key):
    server = serve(routes={"/v1/models": lambda: [whole_reply(401, {})]})
    form = chosen | {"target": "new", "new_target-url": server.url}
    Target.objects.all().delete()
    refused = admin_client.post("/studies/capacity/", form | {"new_target-api_key": first_key})
    assert (list(refused.context["form"].fields["target"].new_form.errors), Target.objects.exists()) == (
        ["api_key"],
        False,
    )
    server.routes["/v1/models"] = {"data": []}
    admin_client.post("/studies/capacity/", form | {"new_target-api_key": "sk-working"})
    assert Secrets.unseal(Target.objects.get().sealed_secrets).api_key == "sk-working"


@pytest.mark.parametrize("kind", ["bench --concurrency 1", "tune", "sweep --rate 1,2"])
def test_what_a_job_says_of_its_server_leaves_the_stored_target_alone(admin_client, queued, kind):
    admin_client.post("/targets/new/", FORM | {"api_key": "sk-working"})
    before = Target.objects.values().get()
    own = "--api-key sk-other --model other --power-url 127.0.0.1:2/metrics?token=hush"
    assert Api().command(*f"{kind} --target gpu --slo e2e:p99<=2s {own}".split()).status_code < 300
    assert (find_job(queued[0]).secrets.api_key, Target.objects.values().get()) == ("sk-other", before)


def test_saving_the_form_leaves_the_settings_in_force_as_they_are(admin_client):
    form = MANAGED | {"declarations": "sizes=--sizes"}
    admin_client.post(
        "/targets/new/", form | {"settings": "gpu_memory_utilization=0.91255, sizes=1,2 prefix_caching=no"}
    )
    edit = f"/targets/{Target.objects.get().pk}/edit/"
    admin_client.post(edit, form | {"settings": admin_client.get(edit).context["form"].initial["settings"]})
    assert Target.objects.get().knobs == {"gpu_memory_utilization": 0.91255, "sizes": "1,2", "prefix_caching": False}


def test_a_command_from_before_its_format_is_read_and_an_admins_save_conceals_its_secret(admin_client, operator_client):
    target = Target.objects.create(name="gpu", command={"argv": ["vllm", "--hf-overrides", '{"token": "hush"}']})
    edit, form = f"/targets/{target.pk}/edit/", MANAGED | {"launch": str(target.spec.command)}
    assert [each.post(edit, form).status_code for each in (operator_client, admin_client)] == [302, 302]
    assert Target.objects.get().command == {"format": 1, "argv": ["vllm", "--hf-overrides", "$HF_OVERRIDES"], "env": {}}


def test_a_command_of_a_later_format_is_not_misread():
    with pytest.raises(BadInput, match="has format 2"):
        _ = Target(command={"format": 2, "argv": ["vllm"]}).spec


def test_a_job_never_takes_a_key_to_a_url_that_it_was_not_entered_for(admin_client, serve):
    first, second = serve(), serve()
    secrets = {"api_key": "sk-typed", "headers": "X-Team: secret"}
    admin_client.post("/targets/new/", FORM | secrets | {"address": first.url})
    common = {"slo": (), "workload": SHORT, "load": Load(concurrency=1, requests=2), "created_by": "test"}
    queued_earlier = start_run(target=Target.objects.get(), **common)
    admin_client.post(f"/targets/{Target.objects.get().pk}/edit/", FORM | {"address": second.url})
    for run in (queued_earlier, start_run(target=Target.objects.get(), **common)):
        execute(run)
    sent = [
        {(each.headers.get("authorization"), each.headers.get("x-team")) for each in server.requests}
        for server in (first, second)
    ]
    assert sent == [{("Bearer sk-typed", "secret")}, {(None, None)}]


@pytest.mark.parametrize("field", ["address", "power_url"])
@pytest.mark.parametrize("host", ["169.254.7.7", "[fe80::7]", "inward.test"])
def test_a_link_local_address_is_not_stored(admin_client, names, field, host):
    names["inward.test"] = ["169.254.7.7"]
    errors = admin_client.post("/targets/new/", FORM | {field: f"http://{host}:8000"}).context["form"].errors
    assert "link-local or cloud-metadata" in errors[field][0]
    assert not Target.objects.exists()


def test_only_an_admin_sets_a_command(admin_client, operator_client):
    assert "Only an admin may set or remove" in operator_client.post("/targets/new/", MANAGED).text
    admin_client.post("/targets/new/", MANAGED)
    target = Target.objects.get()
    edit, unchanged = f"/targets/{target.pk}/edit/", MANAGED | {"launch": str(target.spec.command)}
    assert "Only an admin may set or remove" in operator_client.post(edit, MANAGED | {"launch": "other"}).text
    assert operator_client.post(edit, unchanged | {"gpu_model": "L4"}).status_code == 302
    assert "may declare knobs" in operator_client.post(edit, unchanged | {"declarations": "x=env:PATH"}).text
    assert operator_client.post(f"/targets/{target.pk}/delete/").status_code == 403


def test_testing_a_managed_target_launches_it_with_its_secret(admin_client):
    admin_client.post("/targets/new/", MANAGED)
    page = page_after_check(admin_client, Target.objects.get())
    assert all(text in page for text in ("✓ Connected", "demo", "8,192 tokens", "simulated"))
    assert "sk-in-command" not in page + everything_stored()


def test_testing_a_dead_url_says_what_is_wrong(admin_client):
    target = Target.objects.create(name="dead", url=f"http://127.0.0.1:{free_port()}")
    assert "Connection refused. Check that the server is running" in page_after_check(admin_client, target)


def test_testing_a_connection_says_that_the_settings_could_not_be_read(admin_client, serve):
    models = {"data": [{"id": "m", "owned_by": "vllm"}]}
    server = serve(routes={"/v1/models": models, "/server_info": lambda: [whole_reply(503, {})]})
    assert "settings are not known" in page_after_check(admin_client, Target.objects.create(name="gpu", url=server.url))


def test_testing_a_connection_tries_the_meter_too(admin_client, serve):
    with exporter(TRITON) as meter:
        target = Target.objects.create(name="gpu", url=serve().url, power_url=meter.url)
        assert "triton: GPU-a" in page_after_check(admin_client, target)
        Target.objects.update(power_gpus="GPU-b")
        assert "✓ Connected" not in admin_client.get(target.get_absolute_url()).text
        page = page_after_check(admin_client, target)
    assert all(text in page for text in ("✓ Connected", "Energy would not be measured", "shows no GPU GPU-b"))


def test_the_owners_notes_are_kept_and_stay_text(admin_client):
    page = admin_client.post("/targets/new/", FORM | {"limits": "<b>No</b> advice", "grid_g_per_kwh": 0}, follow=True)
    assert all(text in page.text for text in ("&lt;b&gt;No&lt;/b&gt; advice", "0 g CO2e/kWh"))


def test_what_a_server_says_stays_text(admin_client, serve):
    server = serve(routes={"/v1/models": {"data": [{"id": "<script>alert(1)</script>"}]}})
    page = page_after_check(admin_client, Target.objects.create(name="odd", url=server.url))
    assert "&lt;script&gt;alert(1)" in page
    assert "<script>alert" not in page


@pytest.mark.parametrize(
    ("form", "field"),
    [
        (FORM | {"address": "ftp://x"}, "address"),
        (FORM | {"ca_pem": "not PEM"}, "ca_pem"),
        (FORM | {"pue": 0.5}, "pue"),
        (FORM | {"price_per_hour": -1}, "price_per_hour"),
        (FORM | {"limits": "x" * 4001}, "limits"),
        (FORM | {"idle_s": 10}, "idle_s"),
        (FORM | {"power_url": "nvml"}, "power_url"),
        (MANAGED | {"launch": "vllm serve 'm"}, "launch"),
        (MANAGED | {"settings": "max_num_seqs=many"}, "settings"),
    ],
)
def test_an_error_stands_beside_its_field(admin_client, form, field):
    assert list(admin_client.post("/targets/new/", form).context["form"].errors) == [field]
