import pytest
import yaml

from benchmarks.engines.catalog import VLLM
from benchmarks.engines.command import parse_command
from benchmarks.engines.deployment import deployment_forms
from benchmarks.errors import BadInput

COMMAND = parse_command(
    "HF_TOKEN=hush MODE='a$b' taskset -c 0 /opt/bin/vllm serve org/model --served-model-name no 007 --enforce-eager "
    "--api-key hush -tp 2"
)[0]
FORMS = deployment_forms(VLLM.apply(COMMAND, {"max_num_seqs": 64, "spec_width": 2, "prefix_caching": False}))
SPECULATION = '{"method":"ngram","prompt_lookup_min":2,"prompt_lookup_max":4,"num_speculative_tokens":2}'


def test_the_config_file_keeps_every_value_as_it_was_typed():
    assert yaml.safe_load(FORMS["vllm_config"]) == {
        "model": "org/model",
        "served-model-name": ["no", "007"],
        "enforce-eager": True,
        "tensor-parallel-size": 2,
        "max-num-seqs": 64,
        "speculative-config": SPECULATION,
        "no-enable-prefix-caching": True,
    }
    assert '# Also pass: --api-key "$API_KEY"' in FORMS["vllm_config"]


def test_containers_get_the_arguments_and_references_to_the_secrets():
    pod, service = yaml.safe_load(FORMS["kubernetes"]), yaml.safe_load(FORMS["compose"])
    assert (pod["command"], pod["args"][0], pod["args"][-2]) == (["vllm", "serve"], "org/model", SPECULATION)
    assert ("$(API_KEY)" in pod["args"], "${API_KEY}" in service["command"]) == (True, True)
    assert [each["name"] for each in pod["env"]] == ["API_KEY", "HF_TOKEN", "MODE"]
    assert service["environment"] == {"HF_TOKEN": "${HF_TOKEN}", "MODE": "a$$b"}
    assert "hush" not in str(FORMS)


def test_declared_knobs_reach_flags_switches_and_variables():
    engine = VLLM.with_declared(
        ["block=--block-size", "eager=--enforce-eager switch", "backend=env:BACKEND changes-output"]
    )
    knobs = engine.parse_assignments(["block=32", "eager=off", "backend=FLASH"])
    command = engine.apply(parse_command("vllm serve m --enforce-eager")[0], knobs)
    assert str(command) == "BACKEND=FLASH vllm serve m --block-size 32"
    assert engine.knobs_in(command).items() >= knobs.items()
    assert engine.knob("backend").changes_output


def test_a_declared_key_of_a_json_flag_keeps_its_spelling_and_replaces_its_old_value():
    engine = VLLM.with_declared(["graphs=--compilation_config.cudagraph_mode"])
    command = parse_command("vllm serve m --compilation-config.cudagraph_mode NONE --compilation-config.mode 3")[0]
    assert engine.knobs_in(command)["graphs"] == "NONE"
    assert (
        str(engine.apply(command, {"graphs": "FULL"}))
        == "vllm serve m --compilation-config.mode 3 --compilation-config.cudagraph_mode FULL"
    )


@pytest.mark.parametrize("text", ["x=rm -rf", "p=--port", "rate=--rate", "seqs=--max-num-seqs"])
def test_a_bad_declaration_is_refused(text):
    with pytest.raises(BadInput):
        VLLM.with_declared([text])
