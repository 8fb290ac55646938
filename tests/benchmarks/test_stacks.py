"""The forms that teams commit. `python -m tests.their_templates` puts them through the real chart and schema."""

from types import SimpleNamespace

import pytest
import yaml

from benchmarks.engines.catalog import VLLM
from benchmarks.engines.command import parse_command
from benchmarks.engines.deployment import stack_forms
from benchmarks.errors import CannotMeasure
from benchmarks.launchers.kubernetes.container import Launch
from benchmarks.launchers.kubernetes.owners import owners_form
from benchmarks.launchers.settings import Kubernetes

WINNER = {"max_num_seqs": 64, "max_num_queued_reqs": 90}
CHART = {"metadata": {"labels": {"model": "llama", "helm-release-name": "prod"}}}
KSERVE = {"metadata": {"ownerReferences": [{"kind": "InferenceService", "name": "llama", "controller": True}]}}
GPU = {"limits": {"nvidia.com/gpu": "1", "cpu": "4"}}


def forms(text, knobs=WINNER, **options):
    command = text and VLLM.apply(parse_command(text)[0], knobs)
    values, patch = map(yaml.safe_load, stack_forms(VLLM, command, knobs, **options).values())
    return values["servingEngineSpec"]["modelSpec"][0], patch["spec"]["predictor"]["model"]


def change(deployment, container, knobs, predictor=None, image="", wanted="", **spec):
    def inference_service(name):
        if not predictor:
            raise CannotMeasure("A permission is missing")
        return {"metadata": {"name": name, "namespace": "a"}, "spec": {"predictor": predictor} | spec}

    settings = Kubernetes(namespace="a", deployment="b", url="")
    cluster = SimpleNamespace(settings=settings, inference_service=inference_service)
    launch = Launch({"name": "main", "image": "vllm:1"} | container, VLLM)
    command = VLLM.apply(parse_command(wanted)[0] if wanted else launch.command, knobs)
    form, text = owners_form(cluster, deployment, launch, command, image)
    return form, yaml.safe_load(text), text


def test_a_winner_keeps_prefix_caching_its_admission_limit_and_its_gpus_and_leaves_its_machine_behind():
    entry, model = forms("CUDA_VISIBLE_DEVICES=2,3 HF_TOKEN=hush vllm serve org/m --port 81 -tp 2")
    config = {"enablePrefixCaching": True, "tensorParallelSize": 2, "maxNumSeqs": 64}
    config["extraArgs"] = ["--max-num-queued-reqs", "90"]
    assert entry == {"modelURL": "org/m", "requestGPU": 2, "vllmConfig": config, "envFromSecret": {"name": "vllm"}}
    assert model["args"] == ["--tensor-parallel-size", "2", "--max-num-seqs", "64", "--max-num-queued-reqs", "90"]
    assert (model["resources"]["limits"], "env" in model) == ({"nvidia.com/gpu": "2"}, False)


def test_values_that_helm_or_kubernetes_would_rewrite_stay_as_they_were():
    command = "vllm serve m --max-model-len 1048576 --served-model-name 1e3 y --chat-template '$(x)' --api-key hush"
    text = stack_forms(VLLM, parse_command(command)[0], {})["production_stack"]
    words = ["'1048576'", "--served-model-name", "'1e3'", "'y'", "--chat-template", "$$(x)", "--api-key", "$(API_KEY)"]
    assert text.split("--max-model-len")[1].replace("- ", "").split()[:8] == words


@pytest.mark.parametrize("command", [None, "./start.sh --mine 1", "vllm serve m --config unread.yaml"])
def test_where_the_arguments_are_not_all_known_only_the_knobs_are_given(command):
    entry, model = forms(command)
    assert entry == {"vllmConfig": {"maxNumSeqs": 64, "extraArgs": ["--max-num-queued-reqs", "90"]}}
    assert model == {"args": ["--max-num-seqs", "64", "--max-num-queued-reqs", "90"]}


def test_a_drafter_that_cannot_be_seen_is_not_invented():
    text = stack_forms(VLLM, None, {"spec_width": 3, "max_num_seqs": 8})["kserve"]
    assert ('"num_speculative_tokens": 3' in text, "ngram" in text) == (True, False)


def test_a_pods_own_references_are_kept():
    entry, _ = forms("vllm/vllm-openai:1 --model m --seed '$(SEED)'", {}, pod_image="vllm/vllm-openai:1")
    assert (entry["modelURL"], entry["vllmConfig"]["extraArgs"]) == ("m", ["--seed", "$(SEED)"])


def test_the_charts_deployment_gets_values_without_the_flags_of_its_other_keys():
    command = "vllm serve m --host 0.0.0.0 --port 8000 --tool-call-parser hermes --no-enable-prefix-caching"
    command += " --gpu_memory_utilization 0.9 --middleware a --middleware b --api-key hush --chat-template /templates/t"
    container = {"command": command.split(), "volumeMounts": [{"name": "vllm-templates", "mountPath": "/templates"}]}
    knobs = {"tensor_parallel_size": 2, "prefix_caching": True}
    form, values, text = change(CHART, container | {"resources": GPU}, knobs, image="host:5000/vllm:2")
    config = {"enablePrefixCaching": True, "gpuMemoryUtilization": 0.9, "tensorParallelSize": 2}
    config["extraArgs"] = ["--middleware", "a", "--middleware", "b", "--api-key", "$API_KEY"]
    entry = {"name": "llama", "modelURL": "m", "requestGPU": 2, "repository": "host:5000/vllm", "tag": "2"}
    assert (form, values["servingEngineSpec"]["modelSpec"]) == ("production_stack", [entry | {"vllmConfig": config}])
    assert text.startswith("# First put each secret back")


def test_an_inference_service_gets_only_its_own_arguments_as_it_wrote_them():
    own = ["--model_id={{.Name}}", "--max-num-seqs=8", "--hf-token=hush"]
    container = {"args": ["--model_name=llama", "--max-num-batched-tokens", "512", *own], "resources": GPU}
    knobs = {"max_num_seqs": 64, "max_num_batched_tokens": 1024, "tensor_parallel_size": 2}
    form, steps, text = change(KSERVE, container, knobs, {"model": {"args": own, "resources": GPU}})
    added = ["--max-num-seqs", "64", "--max-num-batched-tokens", "1024", "--tensor-parallel-size", "2"]
    assert {each["path"].removeprefix("/spec/predictor/model/"): each["value"] for each in steps} == {
        "args": ["--model_id={{.Name}}", "--hf-token", "$HF_TOKEN", *added],
        "resources": {"limits": {"nvidia.com/gpu": "2", "cpu": "4"}},
    }
    assert (form, text.startswith("# First put each secret back")) == ("kserve", True)


def test_an_inference_service_with_containers_of_its_own_has_just_that_one_patched():
    predictor = {"containers": [{"name": "proxy"}, {"name": "main", "args": ["m"]}]}
    _, steps, _ = change(KSERVE, {"args": ["m"]}, {"max_num_seqs": 4}, predictor)
    assert steps == [{"op": "add", "path": "/spec/predictor/containers/1/args", "value": ["m", "--max-num-seqs", "4"]}]


@pytest.mark.parametrize("predictor", [{"model": {"args": ["--seed=1"]}}, None])
def test_what_only_the_runtime_can_drop_or_what_cannot_be_read_is_given_for_the_deployment(predictor):
    container = {"args": ["--speculative-config", '{"num_speculative_tokens":2}', "--seed=1"]}
    form, patch, text = change(KSERVE, container, {"spec_width": 0}, predictor)
    assert (form, patch["spec"]["template"]["spec"]["containers"][0]["args"]) == ("deployment", ["--seed=1"])
    assert ("permission is missing" in text) == (not predictor)


def test_variables_that_a_stack_sets_or_refuses_are_left_out_and_named():
    command = parse_command("HF_HOME=/mine PYTHONPATH=/lib PYTHONHASHSEED=1 vllm serve m")[0]
    entry, model = forms(str(command))
    assert (entry["env"], model["env"]) == (
        [{"name": "PYTHONPATH", "value": "/lib"}],
        [{"name": "PYTHONHASHSEED", "value": "1"}],
    )
    assert all("# HF_HOME is left out" in text for text in stack_forms(VLLM, command, {}).values())


def test_the_last_of_a_repeated_flag_is_not_overridden_by_the_extra_arguments():
    entry, _ = forms("vllm serve m --max-model-len=1M --max-model-len 4096", {})
    assert entry["vllmConfig"]["extraArgs"] == ["--max-model-len=1M", "--max-model-len", "4096"]


def test_a_winner_with_no_flags_takes_away_those_of_the_inference_service():
    assert forms("vllm serve m", {})[1] == {"args": []}


def test_a_chat_template_is_kept_from_kserves_own_templates():
    _, model = forms("vllm serve m --chat-template '{{ messages }}'", {})
    assert model["args"] == ["--chat-template", "{{`{{`}} messages }}"]


@pytest.mark.parametrize("command", [None, parse_command("vllm serve m -tp 2")[0]])
def test_parallelism_whose_gpus_cannot_be_counted_asks_for_them(command):
    texts = stack_forms(VLLM, command, {"tensor_parallel_size": 2}).values()
    assert ["a GPU for each" in text for text in texts] == [not command] * 2


@pytest.mark.parametrize("is_charts", [True, False])
def test_a_cache_connector_stays_in_the_extra_arguments_unless_the_chart_made_it(is_charts):
    names = ["LMCACHE_USE_EXPERIMENTAL", *["VLLM_RPC_TIMEOUT"] * is_charts]
    container = {"command": ["vllm", "serve", "m", "--kv-transfer-config", "{}"], "env": [{"name": n} for n in names]}
    assert ("--kv-transfer-config" in change(CHART, container, {"max_num_seqs": 4})[2]) != is_charts


def test_what_the_charts_vllm_config_cannot_change_is_given_for_the_deployment():
    command = "vllm serve m --enable-lora --enable-prefix-caching"
    assert (
        change(CHART, {"command": command.split()}, {}, wanted=command.replace("--enable-lora", ""))[0] == "deployment"
    )
    assert change(CHART, {"command": ["vllm", "serve"], "args": ["m"]}, {"max_num_seqs": 4})[0] == "deployment"


def test_values_without_parallelism_give_its_gpus_back():
    container = {"command": ["vllm", "serve", "m", "-tp", "2"], "resources": {"limits": {"nvidia.com/gpu": "2"}}}
    _, values, _ = change(CHART, container, {}, wanted="vllm serve m")
    assert values["servingEngineSpec"]["modelSpec"][0]["requestGPU"] == 1


@pytest.mark.parametrize(
    ("own", "wanted", "args"),
    [
        ("--max-num-seqs=64", "--seed=1 --max-num-seqs=8", "--max-num-seqs=8"),
        ("--middleware=a", "--seed=1 --max-num-seqs=8 --middleware=a --middleware=b", "--middleware=a --middleware=b"),
        ("", "--seed=2 --max-num-seqs=8", None),
    ],
)
def test_an_inference_service_overrides_only_its_runtimes_knobs_and_keeps_a_flag_that_adds_up(own, wanted, args):
    container, predictor = {"args": ["--seed=1", "--max-num-seqs=8", *own.split()]}, {"model": {"args": own.split()}}
    form, steps, _ = change(KSERVE, container, {}, predictor, wanted=f"vllm:1 {wanted}")
    assert (" ".join(steps[0]["value"]) if form == "kserve" else None) == args


def test_a_new_image_takes_the_place_of_the_runtimes_version():
    _, steps, _ = change(KSERVE, {}, {}, {"model": {"runtimeVersion": "1"}}, image="vllm:2")
    assert steps[-1] == {"op": "remove", "path": "/spec/predictor/model/runtimeVersion"}


def test_the_stable_predictor_is_not_patched_for_what_may_be_its_canary():
    assert change(KSERVE, {}, {"max_num_seqs": 4}, {"model": {"args": []}}, canary=[{}])[0] == "deployment"
