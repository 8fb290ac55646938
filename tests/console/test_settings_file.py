import time
from pathlib import Path

import pytest

from benchmarks.errors import BadInput
from console.accounts.roles import Actor, Role, acting_as, command_line_actor
from console.audit.models import Entry
from console.cli import main
from console.core.secrets import Secrets
from console.gateways import services as gateways
from console.gateways.models import Gateway
from console.schedules.models import Schedule
from console.settings_file.parsing import SettingsFile
from console.settings_file.services import BY_NAME, export_yaml, load_yaml
from console.targets.models import Server, Target
from console.workloads.models import StoredWorkload

FILE = Path(__file__).with_name("settings.yaml").read_text()
SECRETS = {
    "TEST_LAUNCH_KEY": "sk-launch",
    "TEST_KEY": "sk-attached",
    "TEST_HEADER": "team-blue",
    "TEST_HOOK": "http://127.0.0.1:9/hook-secret",
}


def load(text=FILE, secrets=SECRETS, **options):
    with acting_as(command_line_actor()):
        return load_yaml(text, secrets=secrets, **options)


def stored():
    return {name: section.dumped() for name, section in BY_NAME.items()}


def test_a_file_is_stored_as_it_reads_and_loading_it_again_leaves_no_trace():
    assert [change.action for change in load()] == ["added"] * 8
    prod, attached = Target.objects.get(name="prod"), Target.objects.get(name="no")
    assert (prod.knobs, prod.price_per_hour) == ({"max_num_seqs": 8, "prefix_caching": False}, 5.6)
    assert Secrets.unseal(prod.sealed_secrets).command == {"API_KEY": "sk-launch"}
    assert Secrets.unseal(attached.sealed_secrets) == Secrets(api_key="sk-attached", headers={"X-Team": "team-blue"})
    nightly, weekly = Schedule.objects.all()
    assert (nightly.job.load.duration_s, nightly.job.load.warmup_s, nightly.window) == (300, 5, "02:00-05:00")
    assert (weekly.job.request.space[1].choices, weekly.target_to_load().may_restart) == ((8, 16, 32), True)

    entries = Entry.objects.count()
    assert (load(), load(secrets={}), Entry.objects.count()) == ([], [], entries)
    assert SettingsFile(FILE).variables == SECRETS.keys()


def test_an_export_holds_no_secret_and_rebuilds_everything():
    load()
    before, text = stored(), export_yaml()
    assert not [secret for secret in SECRETS.values() if secret in text]
    assert load(text, {}) == []

    load("slos: {}\nworkloads: {}\ntargets: {}\nmonitors: {}\nschedules: {}\nreceivers: {}", prune=True)
    assert not any(stored().values())
    values = {
        "PROD_API_KEY": "sk-launch",
        "NO_API_KEY": "sk-attached",
        "X_TEAM": "team-blue",
        "URL": SECRETS["TEST_HOOK"],
    }
    load(
        text,
        {name: value for name in SettingsFile(text).variables for end, value in values.items() if name.endswith(end)},
    )
    assert stored() == before


def test_a_dry_run_shows_the_difference_and_changes_nothing():
    load()
    before = stored()
    changes = load(FILE.replace("5.6", "6"), SECRETS | {"TEST_KEY": "sk-new"}, dry_run=True)
    assert [(change.name, change.fields) for change in changes] == [
        ("prod", {"price_per_hour": (5.6, 6)}),
        ("no", {"api_key_env": ("(a secret)", "(a new secret)")}),
    ]
    assert stored() == before


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        (
            "gpu_count: 2",
            "gpu_cont: 2",
            "Line 14, targets.prod.gpu_cont: It is not a known field. Did you mean gpu_count",
        ),
        ("5.6", "5,6", 'Line 15, targets.prod.price_per_hour: It is "5,6". Give a number.'),
        ("max_num_seqs: 8,", "max_num_seqs: 0,", "Line 12, targets.prod.knobs: '0' is not a value"),
        ("api_key_env: TEST_KEY", "api_key: sk-attached", "Line 20, targets.no.api_key: A secret is never written"),
        ("TEST_KEY", "sk-attached", "Line 20, targets.no.api_key_env: That is not a variable's name"),
        ('"$API_KEY"', "sk-launch", "Line 10, targets.prod.launch: It holds a secret"),
        ("TEST_HOOK", "UNSET", "Line 48, receivers.on-call.url_env: That environment variable is not set"),
        ("0 3 * * *", "*/5 * * * *", "Line 29: This is not YAML"),
        ("0 3 * * *", "0 25 * * *", "Line 29, schedules.nightly.cron:"),
        ("rate_rps: 20", "rate_rps: -1", "Line 35, schedules.nightly.load.rate_rps: The rate"),
        ("  weekly:", "  nightly:", "Line 36, schedules.nightly: It is given on line 28 too"),
        ("format: 1", "format: 2", "Line 1, format: This tailtuner reads format 1"),
        ("H100", "!run H100", "Line 13, targets.prod.gpu_model: The tag"),
        ("  short:\n", "  short: &loop\n    <<: *loop\n", "go round in a circle"),
    ],
)
def test_a_wrong_file_gets_its_line_field_and_remedy_and_loads_nothing(old, new, words):
    with pytest.raises(BadInput) as raised:
        load(FILE.replace(old, new))
    assert words in str(raised.value)
    assert "sk-" not in str(raised.value)
    assert not any(stored().values())


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: text.replace("\n      ", "\n\t\t\t").replace("\n    ", "\n\t\t").replace("\n  ", "\n\t"),
        lambda text: text.replace("\n    ", "\n\xa0\xa0\xa0\xa0"),
        lambda text: "---\n" + text.replace("gpu_model: H100", "GPU-Model: “H100”  # Pasted.") + "...\n",
        lambda text: "x-card: &card {gpu_count: 2, gpu_model: L4}\n" + text.replace("gpu_count: 2", "<<: *card"),
        lambda text: text.replace("  short:\n", "  - name: short\n"),
    ],
)
def test_a_file_as_people_save_it_loads_the_same(resave):
    load()
    assert load(resave(FILE)) == []


def test_a_missing_seed_is_random_and_a_stored_schedule_keeps_its_own():
    load()
    assert len({each.job.load.seed for each in Schedule.objects.all()} - {0}) == 2
    load(FILE.replace("rate_rps: 20", "rate_rps: 20, seed: 0"))
    assert load() == []
    assert "seed: 0\n" in export_yaml()


def test_a_study_is_refused_several_workers_when_it_is_loaded():
    with pytest.raises(BadInput, match=r"Line 37, schedules.weekly.load.workers: workers does not apply"):
        load(FILE.replace("  weekly:\n", "  weekly:\n    load: {workers: 3}\n"))
    assert load(FILE.replace("  weekly:\n", "  weekly:\n    load: {workers: 1}\n"))


def test_a_stored_key_does_not_follow_a_changed_url():
    load()
    with pytest.raises(BadInput, match="not set, and no secret is stored"):
        load(FILE.replace(":8001", ":8002"), {})


def test_a_serving_target_keeps_the_knobs_that_a_rollout_gave_it():
    load()
    Target.objects.filter(name="prod").update(knobs={"max_num_seqs": 32}, serve_at="127.0.0.1:20001")
    Server.objects.create(target=Target.objects.get(name="prod"))
    with pytest.raises(BadInput, match=r"Line 9, targets\.prod: prod is serving"):
        load()
    assert load(FILE.replace("    knobs: {max_num_seqs: 8, prefix_caching: off}\n", "")) == []


def test_a_trace_is_read_beside_the_file_and_never_for_a_remote_caller(tmp_path):
    (tmp_path / "week.csv").write_text("start_s,prompt_tokens,output_tokens,session\n0,10,5,a\n1,20,6,a\n")
    with pytest.raises(BadInput, match="does not hold that file"):
        load(f"workloads: {{week: {{trace: {tmp_path / 'week.csv'}}}}}")
    load("workloads: {week: {trace: week.csv, think_time: 2s, scale_to_tokens: 64}}", find_file=tmp_path.joinpath)
    assert StoredWorkload.objects.get().file["count"] == 2
    assert [change.name for change in load(export_yaml().replace("week:", "copy:"))] == ["copy"]
    copy, week = (each.workload for each in StoredWorkload.objects.all())
    assert (copy.file, copy.has_sessions, copy.think_time, copy.scale_to_tokens) == (week.file, True, "2s", 64)


def test_only_an_admin_loads():
    with acting_as(Actor("someone", "page", Role.OPERATOR)), pytest.raises(BadInput, match="only an admin"):
        load_yaml(FILE, secrets=SECRETS)


def test_a_schedule_can_override_its_target_back_to_what_is_usual():
    allowed = FILE.replace("    gpu_count: 2\n", "    gpu_count: 2\n    may_restart: yes\n")
    load(allowed.replace("max_num_seqs: [8, 16, 32]", "").replace("    winner: propose\n", ""))
    refused = export_yaml().replace("    target: prod\n", "    target: prod\n    overrides: {may_restart: no}\n")
    assert [change.name for change in load(refused, {})] == ["weekly"]
    assert load(export_yaml(), {}) == []
    assert not Schedule.objects.get(name="weekly").target_to_load().may_restart


GATEWAY = """
slos: {chat: e2e:p99<=2s}
targets: {blue: {url: "127.0.0.1:8001"}, green: {url: "127.0.0.1:8002"}, small: {url: "127.0.0.1:8003"}}
gateways:
  front:
    replicas: [blue]
    fallbacks: small
    slo: chat
    instances: 2
    policies: {limit: 48, hedge: off, max_queue_s: 250ms, spill: on, queue: priority, priorities: [chat:0, batch:1]}
"""


@pytest.fixture
def gateway():
    load(GATEWAY)
    return Gateway.objects.get()


def test_a_gateway_is_stored_as_it_reads_keeps_its_token_and_is_rebuilt_from_an_export(gateway):
    assert [str(*gateway.targets(fallback=each)) for each in (False, True)] == ["blue", "small"]
    assert (gateway.stored_slo.name, gateway.instance_count) == ("chat", 2)
    expected = {"limit": 48, "hedge": False, "max_queue_s": 0.25, "spill": True, "queue": "priority"}
    assert gateway.policies == expected | {"priorities": {"chat": 0, "batch": 1}}
    token = gateways.new_token(gateway)
    assert [change.fields for change in load(GATEWAY.replace("48", "64"))] == [{"policies.limit": (48, 64)}]
    assert gateways.gateway_with(token) == gateway

    gateway.stored_slo.delete()
    before, text = stored(), export_yaml()
    assert before["gateways"]["front"]["slo"] == ["e2e:p99<=2s"]
    assert load(text) == []
    load("targets: {}\ngateways: {}", prune=True)
    assert not any(stored().values())
    load(text)
    assert stored() == before


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("[blue]", "[red]", "Line 6, gateways.front.replicas: There is no target"),
        ("[blue]", "[]", "Line 6, gateways.front.replicas: It has no replicas"),
        ("[blue]", "[blue, small]", "Line 7, gateways.front.fallbacks: A target cannot be both"),
        ("instances: 2", "instances: 0", "Line 9, gateways.front.instances:"),
        ("limit: 48", "limt: 48", "Line 10, gateways.front.policies.limt: There is no policy"),
        ("limit: 48", "limit: 48, batch_wait_s: 1", "Line 10, gateways.front.policies"),
    ],
)
def test_a_wrong_gateway_gets_its_line(old, new, words):
    with pytest.raises(BadInput, match=words):
        load(GATEWAY.replace(old, new))
    assert not any(stored().values())


def test_a_file_from_before_a_shift_does_not_send_the_traffic_back_or_prune_a_running_gateway(gateway):
    gateway.instances.create(key="one", seen_s=time.time() + 3600)
    green = Target.objects.get(name="green")
    shift = gateways.start_shift(gateway, [green], percents=[100], step_s=1, created_by="test")
    with pytest.raises(BadInput, match="is moving the traffic"):
        load(GATEWAY.replace("[blue]", "[blue, green]"))
    gateways.promote(shift, "It held.")
    shift.row().update(state="completed")
    with pytest.raises(BadInput, match=r"Line 6.*moved the traffic away from these, and green has it now"):
        load(GATEWAY)
    assert load(GATEWAY.replace("[blue]", "")) == load(GATEWAY.replace("[blue]", "green")) == []
    with pytest.raises(BadInput, match="front is running"):
        load("gateways: {}", prune=True)
    assert gateway.targets() == [green]


def test_a_dash_as_the_output_is_standard_output(gateway, monkeypatch, tmp_path, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(main, "_get_ready", lambda handler: None)
    assert main.run(["settings", "export", "--output", "-"]) == 0
    assert (capsys.readouterr().out, list(tmp_path.iterdir())) == (export_yaml(), [])


def test_after_a_lost_key_a_load_enters_every_secret_again_and_prunes(settings):
    source = "    source: prometheus\n    prometheus_url: http://127.0.0.1:9\n    prometheus_token_env: TEST_KEY\n"
    text = FILE.replace("    rules:\n", f'{source}    selector: job="chat"\n    rules:\n')
    load(text)
    before = stored()
    load("targets: {spare: {url: '127.0.0.1:9', api_key_env: TEST_KEY}}")
    settings.SECRET_KEY = "another key"
    load(text, prune=True)
    assert stored() == before
