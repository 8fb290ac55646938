"""A job is planned on the settings that its server will have, those in a --config file included."""

import pytest

from benchmarks.errors import BadInput
from benchmarks.launchers.settings import Docker, LauncherSettings
from benchmarks.slo import parse_slo
from benchmarks.workloads.spec import Load
from console.accounts.roles import acting_as, command_line_actor
from console.rollouts.services import start_rollout
from console.runs.services import start_run
from console.settings_file.services import export_yaml
from console.studies.services import planned_study
from console.targets.models import Server, Target
from console.targets.requests import TargetRequest
from console.targets.services import apply_request, save_target
from tests.support.measuring import SHORT
from tuner.searches import SearchSpec

FILE = "model: m\nmax-num-seqs: 48\nspeculative-config: {method: eagle, model: d, num_speculative_tokens: 3}"
FILED = {"max_num_seqs": 48, "spec_width": 3, "spec_method": "eagle"}
JOB = {"slo": parse_slo(["e2e:p99<=2s"]), "workload": SHORT, "load": Load(concurrency=1, duration_s=30)}


@pytest.fixture(autouse=True)
def _as_admin():
    with acting_as(command_line_actor()):
        yield


@pytest.fixture
def file(tmp_path):
    (path := tmp_path / "x.yaml").write_text(FILE)
    return path


def saved(launch, target=None, **options):
    apply_request(target := target or Target(name="gpu"), TargetRequest.of({"launch": launch, **options}))
    save_target(target)
    return Target.objects.get()


def as_released(*argv, **fields):
    return Target.objects.create(name="gpu", command={"argv": argv, "env": {}}, **fields)


def benchmark():
    return start_run(target=Target.objects.get(), created_by="me", **JOB)


def test_the_file_is_read_when_the_target_is_saved_and_again_for_each_job(file):
    target = saved(f"vllm serve --config {file}")
    assert (str(target.spec.command), target.spec.own_knobs) == (f"vllm serve --config {file}", FILED)
    first = benchmark()
    file.write_text(FILE.replace("48", "16"))
    assert benchmark().knobs["max_num_seqs"] == Target.objects.get().spec.own_knobs["max_num_seqs"] == 16
    first.refresh_from_db()
    assert first.spec.own_knobs == FILED


def test_a_serving_target_whose_file_has_changed_is_not_measured_under_either_name(file):
    Server.objects.create(target=(target := saved(f"vllm serve --config {file}")))
    assert benchmark().knobs == FILED
    file.write_text(FILE.replace("48", "16"))
    with pytest.raises(BadInput, match="has changed since gpu began to serve"):
        benchmark()
    assert saved(f"vllm  serve --config {file}", target, gpu_model="H100").spec.own_knobs == FILED


def test_speculation_is_refused_at_once_where_the_file_cannot_be_read_and_the_rest_is_not():
    launch = "vllm serve m --config /elsewhere/x.yaml"
    with pytest.raises(BadInput, match="spec_width cannot be set"):
        saved(launch, knobs={"spec_width": 0})
    target = saved(launch, knobs={"max_num_seqs": 4})
    assert benchmark().knobs == {"max_num_seqs": 4}
    with pytest.raises(BadInput, match="spec_width cannot be set"):
        start_rollout(target=target, changes={"spec_width": 0}, created_by="me", **JOB)
    with pytest.raises(BadInput, match="spec_width cannot be set"):
        planned_study(SearchSpec(), target=target, **JOB)


def test_a_file_that_vllm_would_ignore_is_refused(file):
    with pytest.raises(BadInput, match="ignores --config=FILE"):
        saved(f"vllm serve m --config={file}")


def test_a_containers_file_is_read_through_its_mount(file):
    mounted = LauncherSettings(docker=Docker(mounts=f"{file.parent}:/etc/vllm"))
    assert saved(f"vllm serve --config {file}", launcher=mounted).spec.own_knobs == {}
    assert saved("vllm serve --config /etc/vllm/x.yaml", Target.objects.get()).spec.own_knobs == FILED


@pytest.mark.slow
def test_over_ssh_the_file_is_read_on_that_machine(sshd):
    (sshd.folder / "x.yaml").write_text(FILE)
    target = saved("vllm serve --config ~/x.yaml", launcher=LauncherSettings(ssh=sshd.settings), ssh_key=sshd.key)
    assert target.spec.own_knobs == FILED


@pytest.mark.parametrize("knobs", [{}, {"spec_width": 0}])
def test_reading_the_file_of_a_target_that_the_release_left_serving_never_restarts_it(file, knobs):
    Server.objects.create(target=(target := as_released("vllm", "serve", "--config", str(file), knobs=knobs)))
    launch = target.spec.command_with({}).argv
    assert benchmark().knobs == ({} if knobs else FILED)
    assert Target.objects.get().spec.command_with({}).argv == launch


def test_a_docker_command_that_the_release_stored_opens_and_is_refused_before_it_runs(admin_client):
    target = as_released("docker", "run", "image", "${MODEL}", "#")
    assert b"docker run image" in admin_client.get(target.get_absolute_url()).content
    with pytest.raises(BadInput, match="--docker IMAGE"):
        benchmark()


def test_a_compile_cache_that_was_turned_off_stays_off_through_the_settings_file():
    saved("vllm serve m", launcher=LauncherSettings(docker=Docker(compile_cache="")))
    assert "docker_compile_cache: ''" in str(export_yaml())
