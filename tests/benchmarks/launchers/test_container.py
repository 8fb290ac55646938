"""Reading and changing a container's arguments, in the ways that people write them."""

import pytest

from benchmarks.engines.catalog import VLLM
from benchmarks.engines.command import Command, parse_command
from benchmarks.errors import BadInput
from benchmarks.launchers.kubernetes.cluster import Cluster
from benchmarks.launchers.kubernetes.container import Launch, changed, chosen_container, undoing
from benchmarks.launchers.kubernetes.owners import deployment_patch, gitops_owner
from benchmarks.launchers.settings import Kubernetes

BARE = {"name": "engine", "image": "vllm/vllm-openai"}
NEW = ["--max-num-seqs", "8"]


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ({}, {"args": NEW}),
        ({"args": ["--model", "m", "--max_num_seqs=2"]}, {"args": ["--model", "m", *NEW]}),
        ({"command": ["vllm", "serve", "m"]}, {"command": ["vllm", "serve", "m", *NEW]}),
        (
            {"command": ["vllm", "serve", "--max-num-seqs", "2"], "args": ["$(MODEL)", "--api-key", "$(KEY)"]},
            {"command": ["vllm", "serve"], "args": ["$(MODEL)", "--api-key", "$(KEY)", *NEW]},
        ),
        (
            {"command": ["env", "A=b", "vllm"], "args": ["serve", "--api-key", "sk-hunter22"]},
            {"command": ["env", "A=b", "vllm"], "args": ["serve", "--api-key", "sk-hunter22", *NEW]},
        ),
        (
            {"command": ["/bin/sh", "-c"], "args": ["A='b c' exec vllm serve \"$MODEL\" \\\n --max-num-seqs 2 ~/x\n"]},
            {"command": ["/bin/sh", "-c"], "args": ["A='b c' exec vllm serve \"$MODEL\" ~/x --max-num-seqs 8"]},
        ),
        (
            {"command": ["bash", "-lc", 'vllm serve m --api-key "${KEY}" -x \'{"a": 1}\'']},
            {"command": ["bash", "-lc", 'vllm serve m --api-key "${KEY}" -x \'{"a": 1}\' --max-num-seqs 8']},
        ),
        (
            {"command": ["bash", "-c", "vllm serve m", "--"]},
            {"command": ["bash", "-c", "vllm serve m --max-num-seqs 8", "--"]},
        ),
        (
            {"command": ["bash", "-c"], "args": ["vllm serve m --max-num-seqs 2", "--"]},
            {"command": ["bash", "-c"], "args": ["vllm serve m --max-num-seqs 8", "--"]},
        ),
        (
            {"command": ["/bin/bash", "-c", "--"], "args": ["vllm serve $(MODEL)"]},
            {"command": ["/bin/bash", "-c", "--"], "args": ["vllm serve $(MODEL) --max-num-seqs 8"]},
        ),
        (
            {"command": ["sh", "-ce", "vllm serve m"], "args": ["name", "--unused"]},
            {"command": ["sh", "-ce", "vllm serve m --max-num-seqs 8"], "args": ["name", "--unused"]},
        ),
        (
            {"command": ["tini", "--", "/usr/bin/env", "bash", "-euo", "pipefail", "-c"], "args": ["vllm serve m"]},
            {
                "command": ["tini", "--", "/usr/bin/env", "bash", "-euo", "pipefail", "-c"],
                "args": ["vllm serve m --max-num-seqs 8"],
            },
        ),
        (
            {"args": ["bash", "--login", "-c", "vllm serve m"]},
            {"args": ["bash", "--login", "-c", "vllm serve m --max-num-seqs 8"]},
        ),
        ({"command": ["tini", "--", "vllm", "serve", "m"]}, {"command": ["tini", "--", "vllm", "serve", "m", *NEW]}),
        ({"command": ["bash", "go.sh", "--model", "m"]}, {"command": ["bash", "go.sh", "--model", "m", *NEW]}),
        ({"command": ["/setup.sh", "vllm", "serve", "m"]}, {"command": ["/setup.sh", "vllm", "serve", "m", *NEW]}),
        (
            {"command": ["bash", "-c", '. /env.sh; exec vllm serve --api-key "$KEY" "$@"', "--"], "args": ["m"]},
            {"command": ["bash", "-c", '. /env.sh; exec vllm serve --api-key "$KEY" "$@"', "--"], "args": ["m", *NEW]},
        ),
        (
            {"command": ["sh", "-c", "vllm serve m $EXTRA_ARGS"]},
            {"command": ["sh", "-c", "vllm serve m $EXTRA_ARGS --max-num-seqs 8"]},
        ),
        ({"args": ["m", "--config", "/etc/x.yaml"]}, {"args": ["m", "--config", "/etc/x.yaml", *NEW]}),
    ],
)
def test_a_knob_is_changed_and_nothing_else(before, after):
    launch = Launch(BARE | before, VLLM)
    launch.require_settable(["max_num_seqs"])
    wanted = VLLM.apply(launch.command, {"max_num_seqs": 8})
    result = changed(BARE | before, launch.change_to(wanted))
    assert result == BARE | after
    assert (Launch(result, VLLM).has(wanted), launch.has(wanted)) == (True, False)
    assert changed(result, undoing(BARE | before, result)) == BARE | before
    assert "hunter22" not in str(launch.command) + str(launch.change_to(wanted, reveals=False))


@pytest.mark.parametrize(
    ("container", "has_secret"),
    [
        ({"args": ["m", "--api-key", "hunter22"]}, True),
        ({"command": ["sh", "-c"], "args": ["HF_TOKEN=hunter22 exec vllm serve m"]}, True),
        ({"command": ["sh", "-c"], "args": ['env "PASSWORD=hunter22" vllm serve m']}, True),
        ({"command": ["sh", "-c"], "args": [r'X="{\"token\":\"hunter22\"}" vllm serve m']}, True),
        ({"command": ["env", "HF_TOKEN=hunter22", "vllm", "serve", "m"]}, True),
        ({"command": ["env", "HF_TOKEN=hunter22", "sh", "-c", "vllm serve m"]}, True),
        ({"command": ["sh", "-c"], "args": ['HF_TOKEN="$HUB" vllm serve m --api-key $(KEY)']}, False),
    ],
)
def test_a_patch_to_commit_holds_no_secret_and_says_where_it_left_one_out(container, has_secret):
    launch = Launch(BARE | container, VLLM)
    patch = deployment_patch(
        Cluster(Kubernetes(namespace="a", deployment="b", url="")), launch, launch.command.plus(*NEW), ""
    )
    assert ("hunter22" in patch, patch.startswith("# First put each secret back")) == (False, has_secret)


def test_a_secret_in_json_reaches_the_cluster_and_is_no_change_of_the_arguments():
    args = ["m", "--hf-overrides", '{"token": "hunter22"}']
    launch = Launch(BARE | {"args": args}, VLLM)
    assert launch.command.argv[-1] == "$HF_OVERRIDES"
    assert launch.change_to(launch.command.plus(*NEW))["args"] == [*args, *NEW]
    assert launch.has(Command((BARE["image"], *args)))


@pytest.mark.parametrize(
    "script", ["pip install x && vllm serve m", "vllm serve m | tee log", "cd /x\nvllm serve", "'"]
)
def test_a_script_of_several_commands_is_refused(script):
    with pytest.raises(BadInput, match="more than one plain command"):
        Launch(BARE | {"command": ["sh", "-c"], "args": [script]}, VLLM)


@pytest.mark.parametrize(
    "script",
    [
        'vllm serve -sc {} "$@"',
        'vllm serve --api-key hush "$@"',
        'HF_TOKEN=hush vllm serve "$@"',
        'vllm serve "$@" | tee log',
        "vllm serve $0",
        'vllm serve "${1}"',
        "exec $*",
    ],
)
def test_a_script_that_does_more_with_its_arguments_than_pass_them_on_is_refused(script):
    with pytest.raises(BadInput, match="reads its own arguments"):
        Launch(BARE | {"command": ["bash", "-c", script, "--"], "args": ["m"]}, VLLM)


def script(text, **variables):
    return {"command": ["sh", "-c", text], "env": [{"name": name, "value": value} for name, value in variables.items()]}


@pytest.mark.parametrize(
    ("container", "knob", "said"),
    [
        (script("bash -c 'vllm serve m'"), "max_num_seqs", "inside one argument"),
        ({"command": ["su", "app", "-c", "vllm serve m"]}, "max_num_seqs", "inside one argument"),
        ({"command": ["env", "-S", "vllm serve m"]}, "max_num_seqs", "inside one argument"),
        ({"command": ["/opt/start-vllm.sh"]}, "max_num_seqs", "may not pass flags on"),
        ({"command": ["bash", "/opt/start"]}, "max_num_seqs", "may not pass flags on"),
        (script("vllm serve m $EXTRA_ARGS"), "spec_width", r"flags are in \$EXTRA_ARGS"),
        (script("vllm serve m $(MORE)", MORE="--speculative-config {}"), "spec_width", "flags are in"),
        (script("SAMPLER=a vllm serve m"), "sampler", "sets SAMPLER itself"),
        ({"args": ["m", "--config", "/etc/x.yaml"]}, "spec_width", "/etc/x.yaml"),
    ],
)
def test_a_knob_that_might_not_reach_the_engine_is_refused_and_the_server_can_still_be_measured(container, knob, said):
    launch = Launch(BARE | container, VLLM.with_declared(["sampler=env:SAMPLER"]))
    launch.require_settable([])
    with pytest.raises(BadInput, match=said):
        launch.require_settable([knob])


def test_a_variable_that_holds_no_flag_hinders_no_knob():
    launch = Launch(BARE | script("vllm serve $MODEL $EXTRA_ARGS", MODEL="a-b", EXTRA_ARGS=""), VLLM)
    launch.require_settable(["spec_width"])
    assert launch.command.argv == ("vllm", "serve", "$MODEL", "$EXTRA_ARGS")


def test_among_several_containers_one_must_be_named():
    deployment = {"spec": {"template": {"spec": {"containers": [{"name": "proxy"}, BARE]}}}}
    assert chosen_container(deployment, "engine") == BARE
    with pytest.raises(BadInput, match="proxy, engine"):
        chosen_container(deployment, "")


@pytest.mark.parametrize(
    ("metadata", "owner"),
    [
        ({"annotations": {"argocd.argoproj.io/tracking-id": "x"}}, "Argo CD"),
        ({"managedFields": [{"manager": "argocd-controller"}]}, "Argo CD"),
        ({"labels": {"helm.toolkit.fluxcd.io/name": "x"}}, "Flux"),
        ({"labels": {"app.kubernetes.io/managed-by": "Helm"}}, ""),
    ],
)
def test_gitops_is_recognised(metadata, owner):
    assert gitops_owner({"metadata": metadata}) == owner


PLAIN = {"command": ["vllm", "serve"], "args": ["m", "--hf-token", "hf_old"]}
SCRIPT = {"command": ["sh", "-c"], "args": ['exec vllm serve "$MODEL" --hf-token hf_old']}


@pytest.mark.parametrize(
    ("container", "text"),
    [
        (PLAIN, "vllm serve n --hf-token $NEW"),
        (PLAIN, "python3 -m api --model m"),
        (SCRIPT, "vllm serve $MODEL --seed 1"),
    ],
)
def test_another_command_and_image_are_written_and_the_old_come_back_with_their_secret(container, text):
    secrets, command = {"HF_TOKEN": "hf_old", "NEW": "hf_new"}, parse_command(text)[0]
    old = Launch(container := BARE | container, VLLM, secrets)
    old.require_writable(command, "vllm:2")
    new = Launch(other := changed(container, old.change_to(command, "vllm:2")), VLLM, secrets)
    assert (new.has(command, "vllm:2"), new.has(command, BARE["image"]), "hf_old" in str(other)) == (True, False, False)
    back = changed(other, new.change_to(old.command, BARE["image"]))
    assert (back["image"], back["command"] + back["args"]) == (BARE["image"], container["command"] + container["args"])
    assert "hf_new" not in deployment_patch(
        Cluster(Kubernetes(namespace="a", deployment="b", url="")), old, command, "vllm:2"
    )


@pytest.mark.parametrize(
    ("container", "text", "said"),
    [
        ({"args": ["m"]}, "vllm serve m", "Begin it as the present one"),
        (PLAIN, "A=b vllm serve m", "no variable"),
        (PLAIN, "vllm serve m --hf-token $UNKNOWN", "cannot add or remove"),
        (SCRIPT, "vllm serve m", "cannot add or remove"),
    ],
)
def test_a_command_that_would_not_run_as_it_reads_or_could_not_be_undone_is_refused(container, text, said):
    with pytest.raises(BadInput, match=said):
        Launch(BARE | container, VLLM).require_writable(parse_command(text)[0], "")
