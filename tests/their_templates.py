"""Puts the forms that teams commit through their owners' templates and schemas, which are not ours to ship.

    python -m tests.their_templates CHART_DIR KSERVE_WHEEL_OR_DIR

CHART_DIR is helm/ in vllm-project/production-stack, and the wheel is from `pip download --no-deps kserve`. It needs
helm, kubectl, kustomize, etcd, kube-apiserver, kube-controller-manager and TAILTUNER_TEST_VLLM, whose parser says what
each command means. No KServe controller runs: `pod_of` does what its source does to the arguments.
"""

import ast
import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
import time
import zipfile
from pathlib import Path
from types import SimpleNamespace

import yaml

from benchmarks.engines.catalog import VLLM
from benchmarks.engines.command import parse_command
from benchmarks.engines.deployment import stack_forms
from benchmarks.launchers.kubernetes.container import Launch, chosen_container, gpu_limit
from benchmarks.launchers.kubernetes.owners import owners_form
from benchmarks.launchers.settings import Kubernetes, LauncherSettings
from console.jobs.launch import Launch as Settings
from console.jobs.target_spec import TargetSpec
from tests.support.cluster import ControlPlane

LIMIT = {"max_num_seqs": 64, "max_num_queued_reqs": 90, "max_num_queued_tokens": 2_000_000}
WINNERS = [  # A command, its knobs, and the GPUs that it takes.
    ("vllm serve m", {}, 1),
    ("./start.sh m", LIMIT | {"prefix_caching": True}, 1),
    ("vllm serve m --port 81 --max-num-seqs 8", LIMIT | {"max_num_batched_tokens": 1_048_576}, 1),
    ("vllm serve m", {"spec_width": 3, "prefix_caching": False, "long_prefill_token_threshold": 0}, 1),
    ("vllm serve --model m --no-enable-chunked-prefill", {"prefix_caching": True, "gpu_memory_utilization": 0.85}, 1),
    ("vllm serve m -q awq", {"quantization": "fp8", "kv_cache_dtype": "fp8", "dtype": "bfloat16"}, 1),
    ("CUDA_VISIBLE_DEVICES=2,3 vllm serve m -tp 2 --max-model-len 1000000", LIMIT, 2),
    ("vllm serve m --max-model-len 1M --max-model-len 4096", {"pipeline_parallel_size": 2, "data_parallel_size": 2}, 4),
    ("HF_TOKEN=hush VLLM_X=1e3 VLLM_Y='$(n)' HF_HOME=/mine vllm serve m --api-key quiet", LIMIT, 1),
    ("vllm serve m --chat-template '{{ messages }} $(x) é' --tokenizer y --seed 010", LIMIT, 1),
]
ENTRY = {"name": "llama", "repository": "vllm/vllm-openai", "tag": "v1", "modelURL": "m", "replicaCount": 1}
ENTRY |= {"requestCPU": 4, "requestMemory": "16Gi", "requestGPU": 1, "pvcStorage": "50Gi"}
KEYS = {"enableLoRA": True, "enableTool": True, "toolCallParser": "hermes", "chatTemplate": "t.jinja"}
LMCACHE = {"lmcacheConfig": {"enabled": True, "cpuOffloadingBufferSize": "20"}}  # The chart then needs a vllmConfig.
EXTRA = ["--middleware", "a.b", "--middleware", "c.d", "--api-key", "quiet", "--max_num_batched_tokens=512", "-q=awq"]
CONFIG = {"maxModelLen": 4096, "maxLoras": 2, "gpuMemoryUtilization": 0.9, "runner": "auto", "extraArgs": EXTRA}
OWN_CACHE = ["--enable-lora", "--kv-transfer-config", '{"kv_connector":"LMCacheConnectorV1","kv_role":"kv_both"}']
ENTRIES = [
    {},
    KEYS,
    KEYS | LMCACHE | {"vllmConfig": CONFIG, "chatTemplateConfigMap": "hello"},
    {"vllmConfig": {"enablePrefixCaching": True, "tensorParallelSize": 2, "maxNumSeqs": 8}, "requestGPU": 2},
    {"vllmConfig": {"extraArgs": OWN_CACHE}, "env": [{"name": "LMCACHE_USE_EXPERIMENTAL", "value": "True"}]},
]
CHANGES = [  # Knobs, an image, and the GPUs that they take. Each comes on top of those before it.
    (LIMIT | {"max_num_batched_tokens": 1_048_576, "spec_width": 3}, "", 0),
    ({"max_num_seqs": 8, "spec_width": 0, "prefix_caching": False, "tensor_parallel_size": 4}, "host:5000/vllm:v2", 4),
    ({"tensor_parallel_size": 1, "pipeline_parallel_size": 2, "prefix_caching": True, "quantization": "fp8"}, "", 2),
]
MODEL = {"modelFormat": {"name": "vLLM"}, "resources": {"limits": {"nvidia.com/gpu": "1", "cpu": "4"}}}
PROGRAM = ["python", "-m", "vllm.entrypoints.openai.api_server"]
RUNTIME = ["--port=8080", "--model=m", "--max-num-seqs=8"]
PREDICTORS = [
    {"model": MODEL},
    {"model": MODEL | {"args": ["--served-model-name={{.Name}}", *EXTRA], "runtimeVersion": "v1"}},
    {
        "containers": [
            {"name": "kserve-container", "image": "vllm:v1", "args": RUNTIME, "resources": MODEL["resources"]}
        ]
    },
]
PARSE = """
import json, sys
from vllm.entrypoints.launchers.cli_args import make_arg_parser
from vllm.utils.argparse_utils import FlexibleArgumentParser
parser = make_arg_parser(FlexibleArgumentParser())
print(json.dumps([vars(parser.parse_args(each)) for each in json.load(sys.stdin)], default=repr))
"""

faults, pairs = [], []


def run(*words, text=""):
    done = subprocess.run(words, input=text, capture_output=True, text=True, check=False)
    if done.returncode:
        raise ValueError(f"{words[0]} said: {done.stderr.strip()}")
    return done.stdout


def kubectl(*words, document=None):
    return json.loads(run("kubectl", *words, "--warnings-as-errors", "--output=json", text=json.dumps(document)))


def expect(what, found, wanted):
    if found != wanted:
        faults.append(f"{what}: {found!r}, not {wanted!r}")


def check(function, *arguments):
    try:
        function(*arguments)
    except ValueError as error:
        faults.append(f"{function.__name__} {arguments[-1]}: {error}")


def expect_refusal(function, *arguments):
    """Or a schema that checks nothing would pass us."""
    try:
        function(*arguments)
    except ValueError:
        return
    faults.append(f"{function.__name__} took {arguments[-1]}")


def filled(word, variables):
    """As the kubelet reads $(NAME) and $$."""
    return re.sub(r"\$\$|\$\((\w+)\)", lambda match: variables.get(match[1], match[0]) if match[1] else "$", word)


def expect_same_meaning(what, found, wanted):
    starts = (*PROGRAM, "vllm", "serve", "./start.sh", "vllm:v1", "host:5000/vllm:v2")  # An image may stand for one.
    pairs.append((what, *([word for word in each if word not in starts] for each in (found, wanted))))


def compare_meanings():
    python = Path(os.environ["TAILTUNER_TEST_VLLM"]).with_name("python")
    output = run(python, "-c", PARSE, text=json.dumps([words for _, *both in pairs for words in both]))
    meanings = json.loads(re.sub(r"engine_id='[\w-]+'", "", output.splitlines()[-1]))  # That one is random.
    for each in meanings:  # What the stack decides, and that the chart cannot leave prefix caching unsaid.
        each |= {"model": each.pop("model_tag") or each["model"], "host": None, "port": None}
        each["enable_prefix_caching"] = each["enable_prefix_caching"] is not False
    for (what, *_), found, wanted in zip(pairs, meanings[::2], meanings[1::2], strict=True):
        for name in wanted:
            expect(f"{what}: {name}", found[name], wanted[name])


def expect_winner(what, container, winner):
    text, knobs, gpus = winner
    command, secrets = parse_command(text)
    command = VLLM.apply(command, knobs).revealed(secrets)
    variables = secrets if container.get("envFrom") == [{"secretRef": {"name": "vllm"}}] else {}
    variables |= {each["name"]: filled(each.get("value", ""), variables) for each in container.get("env", [])}
    words = [filled(word, variables) for word in (*container["command"], *container.get("args", ()))]
    expect_same_meaning(what, words, command.argv)
    expect(f"{what}: GPUs", gpu_limit(container), gpus)
    for name, value in command.env.items():
        is_the_machines = name in ("CUDA_VISIBLE_DEVICES", "HF_HOME")
        expect(f"{what}: has its {name}", variables.get(name) == value, not is_the_machines)


def winners_form(winner, name):
    return stack_forms(VLLM, VLLM.apply(parse_command(winner[0])[0], winner[1]), winner[1])[name]


def round_trips(what, deployment, form, commit, *, read_service=None):
    """`commit` takes a form's text, and gives the Deployment that comes of it."""
    place = Kubernetes(namespace="default", deployment="llama", url="")
    cluster = SimpleNamespace(settings=place, inference_service=read_service)

    def launch():
        return Launch(deployment["spec"]["template"]["spec"]["containers"][0], VLLM)

    def hand_over(knobs, image):
        name, text = owners_form(cluster, deployment, launch(), VLLM.apply(launch().command, knobs), image)
        if name != form:
            raise ValueError(f"{knobs} came as {name}")
        return commit(re.sub(r"\$(\w+)$", lambda match: launch().secrets[match[1]], text, flags=re.MULTILINE))

    for knobs, image, gpus in CHANGES:
        old, deployment = launch(), hand_over(knobs, image)
        new, wanted, case = launch(), VLLM.apply(old.command, knobs), f"{what} with {knobs}"
        expect_same_meaning(case, new.command.revealed(new.secrets).argv, wanted.revealed(old.secrets).argv)
        expect(f"{case}: image", new.image, image or old.image)
        expect(f"{case}: GPUs", gpu_limit(new.container), gpus or gpu_limit(old.container))
        change = Settings({}, old.command, old.image), Settings(knobs, old.command, image or old.image)
        launcher = LauncherSettings(kubernetes=place)
        specs = (TargetSpec(command=each.command, pod_image=each.image, launcher=launcher) for each in (old, new))
        expect(f"{case}: seen before and after", [each.has_change(*change) for each in specs], [False, True])
        deployment = hand_over(knobs, image)
        expect(f"{case}: a second round", sorted(launch().command.argv), sorted(new.command.argv))


def rendered(chart, entry):
    """As the API server takes it from Helm 4."""
    values = json.dumps({"servingEngineSpec": {"modelSpec": [entry]}})
    documents = filter(None, yaml.safe_load_all(run("helm", "template", "prod", chart, "--values=-", text=values)))
    deployment = next(each for each in documents if each["metadata"]["name"] == "prod-llama-deployment-vllm")
    return kubectl("apply", "--server-side", "--dry-run=server", "--filename=-", document=deployment)


def entry_in(text):
    """Read by Helm's kind of YAML, which differs from Python's on what is a number."""
    as_json = run("kubectl", "label", "--local", "-f-", "a=b", "-ojson", text=f"apiVersion: a/v1\nkind: A\n{text}")
    return json.loads(as_json)["servingEngineSpec"]["modelSpec"][0]


def chart_takes_winner(chart, winner):
    entry = ENTRY | {"vllmConfig": {"maxNumSeqs": 1}} | entry_in(winners_form(winner, "production_stack"))
    container, what = chosen_container(rendered(chart, entry), "vllm"), f"Values for {winner[0]}"
    expect_winner(what, container, winner)
    if winner[2] > 1:
        expect(f"{what}: shared memory", "/dev/shm" in [each["mountPath"] for each in container["volumeMounts"]], True)


def chart_takes_changes(chart, keys):
    entry = ENTRY | keys

    def commit(text):
        entry.update(entry_in(text))
        return rendered(chart, entry)

    round_trips(f"The entry {ENTRIES.index(keys)}", rendered(chart, entry), "production_stack", commit)


def install_inference_services(plane, sdk):
    """With a schema made from the SDK's models, and from the API server's own for the types of Kubernetes."""
    root = Path(sdk) if Path(sdk).is_dir() else zipfile.Path(sdk)
    classes = {
        node.name: (node, text)
        for text in (each.read_text() for each in (root / "kserve/models").iterdir() if each.name.startswith("v1beta1"))
        for node in ast.parse(text).body
        if isinstance(node, ast.ClassDef)
    }
    builtin = plane.send("GET", "/openapi/v3/apis/apps/v1")["components"]["schemas"]

    def inlined(schema):
        if reference := schema.get("allOf", [schema])[0].get("$ref"):
            return inlined(builtin[reference.rpartition("/")[2]])
        if "oneOf" in schema:
            return {"x-kubernetes-int-or-string": True}
        parts = {key: inlined(schema[key]) for key in ("items", "additionalProperties") if key in schema}
        fields = {name: inlined(each) for name, each in schema.get("properties", {}).items()}
        return {key: schema[key] for key in ("type", "required") if key in schema} | parts | {"properties": fields}

    def schema_of(kind):
        if match := re.fullmatch(r"list\[(.*)]", kind):
            return {"type": "array", "items": schema_of(match[1])}
        if match := re.fullmatch(r"dict\(str, (.*)\)", kind):
            return {"type": "object", "additionalProperties": schema_of(match[1])}
        if plain := {"str": "string", "int": "integer", "bool": "boolean", "float": "number"}.get(kind):
            return {"type": plain}
        if kind not in classes:
            found = builtin.get(f"io.k8s.api.core.v1.{kind.removeprefix('V1')}")
            return inlined(found) if found else {"type": "object"}  # Which takes no field.
        node, text = classes[kind]
        types, names = (ast.literal_eval(each.value) for each in node.body if isinstance(each, ast.Assign))
        required = [names[each] for each in re.findall(r"Invalid value for `(\w+)`, must not be", text)]
        fields = {names[each]: schema_of(types[each]) for each in types}
        return {"type": "object", "required": required, "properties": fields}

    schema = {"type": "object", "properties": {"spec": schema_of("V1beta1InferenceServiceSpec")}}
    version = {"name": "v1beta1", "served": True, "storage": True, "schema": {"openAPIV3Schema": schema}}
    names = {"plural": "inferenceservices", "kind": "InferenceService"}
    spec = {"group": "serving.kserve.io", "scope": "Namespaced", "names": names, "versions": [version]}
    definition = {"metadata": {"name": "inferenceservices.serving.kserve.io"}, "spec": spec}
    plane.send("POST", "/apis/apiextensions.k8s.io/v1/customresourcedefinitions", definition)
    while "inferenceservices" not in run("kubectl", "api-resources"):
        time.sleep(0.2)


def created(predictor):
    run("kubectl", "delete", "inferenceservice", "llama", "--ignore-not-found")
    service = {"apiVersion": "serving.kserve.io/v1beta1", "kind": "InferenceService", "metadata": {"name": "llama"}}
    return kubectl("create", "--filename=-", document=service | {"spec": {"predictor": predictor}})


def patched(text):
    """By the command in its own heading. Kustomize must come to the same."""
    before = kubectl("get", "inferenceservice", "llama")
    words = shlex.split(re.search(r"# kubectl (patch .*THIS_FILE)", text)[1].replace("NAME", "llama"))
    Path("THIS_FILE").write_text(text)
    after = kubectl(*words)
    Path("THIS_FILE").write_text(text if "json" in words else f"{text}\nmetadata: {{name: llama, namespace: default}}")
    patch = {"path": "THIS_FILE"} | ({"target": {"kind": "InferenceService"}} if "json" in words else {})
    Path("service.yaml").write_text(json.dumps(before))
    Path("kustomization.yaml").write_text(json.dumps({"resources": ["service.yaml"], "patches": [patch]}))
    expect("Kustomize", yaml.safe_load(run("kustomize", "build"))["spec"], after["spec"])
    return after


def pod_of(service):
    """The runtime's arguments come first, runtimeVersion replaces the tag, and the whole is a Go template."""
    predictor = service["spec"]["predictor"]
    if model := predictor.get("model"):
        image = model.get("image", "vllm:v1")
        image = f"{image.rpartition(':')[0]}:{model['runtimeVersion']}" if "runtimeVersion" in model else image
        container = model | {"name": "kserve-container", "image": image, "command": PROGRAM}
        container["args"] = RUNTIME + model.get("args", [])
    template = json.dumps(container if model else predictor["containers"][0])
    Path("go/templates").mkdir(parents=True, exist_ok=True)
    Path("go/Chart.yaml").write_text("{apiVersion: v2, name: go, version: 0.0.0}")
    Path("go/templates/pod.yaml").write_text(f'{{{{ with dict "Name" "llama" }}}}{template}{{{{ end }}}}')
    return yaml.safe_load(run("helm", "template", "go"))


def kserve_takes_winner(winner):
    created({"model": MODEL | {"args": ["--seed=1"]}})
    container = pod_of(patched(winners_form(winner, "kserve")))
    container["args"].remove(RUNTIME[-1])  # A runtime's own knob stays, unless the winner sets it.
    expect_winner(f"The patch for {winner[0]}", container, winner)


def kserve_takes_changes(predictor):
    def deployment_of(service):
        owners = [{"kind": "InferenceService", "name": "llama", "controller": True}]
        return {
            "metadata": {"ownerReferences": owners},
            "spec": {"template": {"spec": {"containers": [pod_of(service)]}}},
        }

    round_trips(
        f"The predictor {PREDICTORS.index(predictor)}",
        deployment_of(created(predictor)),
        "kserve",
        lambda text: deployment_of(patched(text)),
        read_service=lambda name: kubectl("get", "inferenceservice", name),
    )


def main(chart, sdk):
    with ControlPlane() as plane, tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        Path("kubeconfig").write_text(plane.kubeconfig())
        os.environ |= {"KUBECONFIG": f"{folder}/kubeconfig", "KUBECACHEDIR": f"{folder}/cache"}
        install_inference_services(plane, sdk)
        expect_refusal(rendered, chart, ENTRY | {"vllmConfig": {"maxModelLen": "many"}})
        for wrong in ({"arguments": []}, {"args": [64]}, {"env": [{"name": "A", "text": "b"}]}):
            expect_refusal(created, {"model": MODEL | wrong})
        for winner in WINNERS:
            check(chart_takes_winner, chart, winner)
            check(kserve_takes_winner, winner)
        for keys in ENTRIES:
            check(chart_takes_changes, chart, keys)
        for predictor in PREDICTORS:
            check(kserve_takes_changes, predictor)
        compare_meanings()
    print(*faults, f"{len(pairs)} commands compared, {len(faults)} faults", sep="\n")
    return bool(faults)


if __name__ == "__main__":
    sys.exit(main(*map(os.path.abspath, sys.argv[1:])) if len(sys.argv) == 3 else __doc__)
