"""vLLM's flags in the resources that teams commit: values for the production-stack chart, and a patch for KServe."""

import json
import re
from collections.abc import Sequence
from typing import Any

from benchmarks.engines.catalog import VLLM
from benchmarks.engines.command import Command
from benchmarks.engines.parallelism import ranks_in, spans_machines

SECRET = "vllm"  # The Secret that the forms take a command's secrets from.

SWITCH_KEYS = {"--enable-prefix-caching": "enablePrefixCaching", "--enable-chunked-prefill": "enableChunkedPrefill"}
_VALUE_KEYS = {
    "--max-model-len": "maxModelLen",
    "--dtype": "dtype",
    "--tensor-parallel-size": "tensorParallelSize",
    "--max-num-seqs": "maxNumSeqs",
    "--gpu-memory-utilization": "gpuMemoryUtilization",
    "--max-loras": "maxLoras",
}
_PLAIN_NUMBER = re.compile(r"[1-9]\d{0,5}|0\.[1-9](\d*[1-9])?")  # Helm would write a million as 1e+06.
_PLACED_BY_THE_STACK = ("--model", "--host", "--port", "--uds")
_OF_ONE_MACHINE = ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER")  # A pod sees only the GPUs that it is given.
_SET_BY_THE_CHART = ("HF_HOME", "PYTHONHASHSEED", "PROMETHEUS_MULTIPROC_DIR", "POD_IP")  # Helm 4 refuses one twice.
_SET_BY_KSERVE = ("HF_HOME", "PYTHONPATH")  # Its webhook refuses the latter.
_INTO_THE_ENTRY = "# Merge this into the model's entry in your values. As a file of its own, it would replace the list."


def production_stack(arguments: Command, *, is_whole: bool, entry: dict[str, Any] | None = None) -> str:
    """`arguments` follow `vllm serve`. Unless they are whole, they are only those that change."""
    config: dict[str, Any] = {"enablePrefixCaching": True} if is_whole else {}  # Without it, the chart turns that off.
    extra: list[str] = []
    for flag in arguments.without(*_PLACED_BY_THE_STACK).flags():
        text, key = " ".join(flag.values), not Command(tuple(extra)).has(flag.name) and _VALUE_KEYS.get(flag.name)
        if switch := SWITCH_KEYS.get(flag.setting):
            config[switch] = flag.name == flag.setting
        elif key and (key == "dtype" or _PLAIN_NUMBER.fullmatch(text)):
            config[key] = text if key == "dtype" else json.loads(text)
        else:
            extra += flag.words  # These come last, and so they win.
    if gpus := _gpus(arguments, is_whole):
        config.setdefault("tensorParallelSize", 1)  # The key also mounts the shared memory that ranks need.
    model = {"modelURL": arguments.value_of("--model") or next(iter(arguments.lead()), ""), "requestGPU": gpus}
    model["vllmConfig"] = config | ({"extraArgs": extra} if extra else {})
    model["env"] = _variables(arguments, _SET_BY_THE_CHART)
    entry = {"name": "", **model, **(entry or {})}
    values = {"servingEngineSpec": {"modelSpec": [{key: value for key, value in entry.items() if value}]}}
    how = "# Its vllmConfig takes the place of yours." + " Add its env to yours." * bool(model["env"])
    if not is_whole:
        how = "# Keep your other extraArgs and env, but no flag that is set here.\n"
        how += "# A vllmConfig without enablePrefixCaching turns prefix caching off."
    return "\n".join([_INTO_THE_ENTRY, how, *_notes(arguments, is_whole, _SET_BY_THE_CHART), as_yaml(values)])


def kserve(arguments: Command, *, is_whole: bool, takes_secrets: bool = False) -> str:
    """The runtime's own arguments come first, and give the model its name and its port."""
    flags = [each for each in arguments.flags() if each.name not in (*_PLACED_BY_THE_STACK, "--served-model-name")]
    gpus = {"nvidia.com/gpu": str(count)} if (count := _gpus(arguments, is_whole)) else {}
    model: dict[str, Any] = {
        "args": [word for each in flags for word in each.words],
        "env": _variables(arguments, _SET_BY_KSERVE),
        "envFrom": takes_secrets and [{"secretRef": {"name": SECRET}}],
        "resources": {part: dict(gpus) for part in ("limits", "requests") if gpus},
    }
    predictor = {"model": {key: value for key, value in model.items() if value or (key == "args" and is_whole)}}
    patch = {"apiVersion": "serving.kserve.io/v1beta1", "kind": "InferenceService", "spec": {"predictor": predictor}}
    kept = "your env, and any args that name the model, such as --model_id" if is_whole else "the others that you have"
    lines = [
        "# kubectl patch inferenceservice NAME --type merge --patch-file THIS_FILE. For Kustomize, add metadata.name.",
        f"# Its lists replace yours, so first put in {kept}.",
        *_notes(arguments, is_whole, _SET_BY_KSERVE),
        as_yaml(patch).replace("{{", "{{`{{`}}"),  # KServe runs the container through Go's templates.
    ]
    return "\n".join(lines)


def as_yaml(document: dict[str, Any] | Sequence[Any]) -> str:
    import yaml

    class Dumper(yaml.SafeDumper):
        """It also quotes the text that only Go's YAML takes for a number or a truth, such as 1e3 and y."""

    Dumper.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"[-+.]?\d|[yYnN]$"), None)
    return yaml.dump(document, Dumper=Dumper, sort_keys=False, width=2**16, allow_unicode=True).strip()


def pods_variables(command: Command) -> dict[str, str]:
    return {name: text for name, text in command.env.items() if text != f"${name}" and name not in _OF_ONE_MACHINE}


def _variables(arguments: Command, theirs: Sequence[str]) -> list[dict[str, str]]:
    return [{"name": name, "value": text} for name, text in pods_variables(arguments).items() if name not in theirs]


def _notes(arguments: Command, is_whole: bool, theirs: Sequence[str]) -> list[str]:
    notes = [f"# {name} is left out: the stack decides it." for name in pods_variables(arguments) if name in theirs]
    needs_gpus = ranks_in(arguments) and not _gpus(arguments, is_whole)
    return notes + ["# Also give the pod a GPU for each of its ranks, and shared memory."] * bool(needs_gpus)


def _gpus(arguments: Command, is_whole: bool) -> int:
    """Those of one pod. 0 if the arguments do not tell, and the pod then keeps what it has."""
    return ranks_in(VLLM.in_full(arguments)) if is_whole and not spans_machines(arguments) else 0
