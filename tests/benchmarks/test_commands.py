import json
import shlex

import pytest

from benchmarks.engines.catalog import VLLM
from benchmarks.engines.command import parse_command
from benchmarks.errors import BadInput


def applied(text, **knobs):
    return VLLM.apply(parse_command(text)[0], knobs)


def speculation(command):
    return json.loads(command.value_of("--speculative-config"))


@pytest.mark.parametrize(
    "old", ["--max-num-seqs 4", "--max-num-seqs=4", "--max_num_seqs 4", "--max-num-seqs 4 " * 2, ""]
)
def test_a_knob_replaces_its_flag_however_that_is_spelled(old):
    assert (
        str(applied(f"vllm serve m {old} --enforce-eager", max_num_seqs=9))
        == "vllm serve m --enforce-eager --max-num-seqs 9"
    )


@pytest.mark.parametrize(
    "old",
    [
        """--speculative-config '{"method":"draft_model","model":"d","num_speculative_tokens":2}'""",
        """-sc '{"method":"draft_model","model":"d"}' --spec-tokens 2""",
        "-sc.method draft_model --speculative_config.model=d --speculative-config.num-speculative-tokens 2",
        "--spec-method draft_model --spec-model d --spec-tokens 2",
    ],
)
def test_spec_width_edits_the_settings_that_are_there_and_zero_removes_them(old):
    assert VLLM.knobs_in(applied(f"vllm serve m {old}"))["spec_width"] == 2
    edited = applied(f"vllm serve m {old}", spec_width=6)
    assert speculation(edited) == {"method": "draft_model", "model": "d", "num_speculative_tokens": 6}
    assert len(edited.argv) == 5
    assert str(applied(f"vllm serve m {old}", spec_width=0)) == "vllm serve m"


def test_spec_width_uses_ngram_where_the_command_has_no_speculation():
    assert speculation(applied("vllm serve m", spec_width=4))["method"] == "ngram"


def test_a_switch_does_not_swallow_the_word_after_it():
    command = applied("vllm serve --enable-prefix-caching m", prefix_caching=False)
    assert str(command) == "vllm serve m --no-enable-prefix-caching"


def test_secrets_leave_the_command_and_come_back_at_launch():
    command, secrets = parse_command("HF_TOKEN=hf_1 A=b vllm serve m --api-key=k1 k2 --max-num-batched-tokens 64")
    assert (
        str(command)
        == 'HF_TOKEN="$HF_TOKEN" A=b vllm serve m --api-key "$API_KEY" "$API_KEY_2" --max-num-batched-tokens 64'
    )
    assert parse_command(str(command)) == (command, {})
    assert str(command.revealed(secrets)).startswith("HF_TOKEN=hf_1 A=b vllm serve m --api-key k1 k2")


@pytest.mark.parametrize(
    ("text", "said"),
    [("vllm serve 'm", "quotes"), ("", "no program"), ("cd x && vllm serve m", "not run by a shell")],
)
def test_a_bad_command_says_why(text, said):
    with pytest.raises(BadInput, match=said):
        parse_command(text)


@pytest.mark.parametrize(
    "text", ["max_num_seqs=1.5", "max_num_seqs=$(id)", "spec_method=--x", "turbo=1", "rate=nan", "x"]
)
def test_a_bad_knob_value_never_reaches_a_command(text):
    with pytest.raises(BadInput):
        VLLM.parse_assignments([text])


@pytest.mark.parametrize(
    "text", ["HUB_KEY=hush vllm", "HTTPS_PROXY=http://me:hush@proxy vllm", "vllm --from=s3://me:hush@x"]
)
def test_other_shapes_of_secret_are_kept_out_too(text):
    command, secrets = parse_command(text)
    assert "hush" not in str(command)
    assert "hush" in str(command.revealed(secrets))


def test_llama_cpp_s_short_flag_for_a_hub_token_is_a_secret():
    command, secrets = parse_command("llama-server -hf org/model -hft hf_1")
    assert (str(command), secrets) == ('llama-server -hf org/model -hft "$HFT"', {"HFT": "hf_1"})


@pytest.mark.parametrize(
    "words",
    [
        """--hf-overrides '{"token": "hush"}'""",
        """--model-loader-extra-config='{"a": "b", "s3": {"secretAccessKey":"hush"}}'""",
        """--extra '{"headers": {"Authorization": "Bearer hush"}}'""",
        """--hf-overrides "{'hf_token': 'hush'}" """,
        "--hf-overrides.token hush",
    ],
)
def test_json_that_holds_a_secret_is_kept_out_whole(words):
    command, secrets = parse_command(f"vllm serve m {words}")
    assert "hush" not in str(command)
    assert command.revealed(secrets).argv[-1] == shlex.split(words)[-1].rpartition("=")[2]
    assert parse_command(str(command)) == (command, {})


@pytest.mark.parametrize(
    "value",
    [
        {"pad_token": "<|pad|>", "cls_token": "[CLS]", "eos_token_id": 2},
        {"classifier_from_token": ["no", "yes"]},
        {"token": "$(HF_TOKEN)"},
    ],
)
def test_json_that_only_speaks_of_tokens_stays_readable(value):
    assert parse_command(f"vllm serve m --hf-overrides '{json.dumps(value)}'")[1] == {}


def test_speculative_settings_that_hold_a_secret_say_why_they_cannot_be_tuned():
    with pytest.raises(BadInput, match="is kept secret"):
        applied("""vllm serve m -sc '{"model": "d", "token": "hush"}'""", spec_width=2)


@pytest.mark.parametrize("words", ["--api-k hush", "--hf-tok=hush", "--otlp-traces-endpoint 'https://h/v1?token=hush'"])
def test_an_abbreviated_flag_or_a_query_gives_no_secret_away(words):
    assert "hush" not in str(parse_command(f"vllm serve m {words}")[0])


@pytest.mark.parametrize(
    "text",
    [
        "vllm serve m \\ \n  --seed 1",
        "vllm serve m\\\t\r\n--seed 1 \\",
        "vllm serve m \\ --seed \\ 1",
        "vllm serve m\\ --seed\u00a01",
        "# Don't touch\nvllm serve m --seed 1 # it's > 0",
        "vllm serve m \\\n  # --enforce-eager \\\n  --seed 1",
        "vllm serve m \\ # the model\n  --seed 1",
    ],
)
def test_comments_and_broken_continuations_do_not_reach_the_server(text):
    assert parse_command(text)[0].argv == ("vllm", "serve", "m", "--seed", "1")


@pytest.mark.parametrize(
    ("word", "expected"),
    [
        ("${MODEL}", ["$MODEL"]),
        ('"${MODEL}"', ["$MODEL"]),
        ("$MODEL", ["$MODEL"]),
        ("--seed=${SEED}", ["--seed", "$SEED"]),
        ('"$HOME/a b"', ["~/a b"]),
        ("--dir=${HOME}/a", ["--dir=~/a"]),
        ("a#b", ["a#b"]),
        ("a\\ b", ["a b"]),
        ("'# ${a} | `b` > $(c)'", ["# ${a} | `b` > $(c)"]),
        ("'^a$'", ["^a$"]),
        ('"\\$a <|end|>"', ["$a <|end|>"]),
        ("''", [""]),
    ],
)
def test_a_word_means_what_it_would_to_a_shell_and_survives_being_shown(word, expected):
    command = parse_command(f"vllm serve {word}")[0]
    assert list(command.argv[2:]) == expected
    assert parse_command(str(command))[0] == command


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("vllm serve $MODELS/llama", "Write the value out"),
        ("vllm serve ${MODEL:-m}", "Write the value out"),
        ("vllm serve $model", "Write the value out"),
        ('vllm serve "$(cat m)"', "Write the value out"),
        ("vllm serve `cat m`", "Write the value out"),
        ("vllm serve m --lora-modules a=$LORA", "Write the value out"),
        ("PATH=/opt/bin:$PATH vllm serve m", "after PATH="),
        ("vllm serve m --api-key hush$hush", "single quotes"),
        ("nohup vllm serve m >log 2>&1 &", "'>'"),
        ("vllm serve m&", "'&'"),
        ("vllm serve m &>log", "'&>'"),
        ("vllm serve m|tee log", "not run by a shell"),
        ("cd x; vllm serve m", "';'"),
        ("docker run --gpus all -v $PWD/x:/x -e HF_TOKEN=hush vllm/vllm-openai --model m", "--docker IMAGE"),
        ("A=b sudo -E /usr/bin/docker compose up", "--docker IMAGE"),
        ("podman run image", "--docker IMAGE"),
        ("docker run -itd --network host image", "--docker IMAGE"),
        ("docker run --network host image sh -c 'vllm serve m'", "own command"),
        ("systemd-run vllm serve m", "own command"),
        ("conda run -n v bash -o pipefail -c 'vllm serve m'", "own command"),
        ("ssh gpu-1 vllm serve m", "--ssh"),
        ("kubectl exec pod -- vllm serve m", "--kubernetes"),
        ("nohup setsid vllm serve m", "own command"),
        ("bash -lc 'vllm serve m'", "own command"),
    ],
)
def test_what_needs_a_shell_or_another_launcher_is_refused_with_the_remedy(text, said):
    with pytest.raises(BadInput, match=said) as refusal:
        parse_command(text)
    assert "hush" not in str(refusal.value)


@pytest.mark.parametrize(
    "text",
    [
        "nohup vllm serve docker",
        "taskset -c 0 vllm serve m",
        "bash start.sh -c 1",
        """sh -c 'exec vllm "$@"' sh serve""",
        """bash -c 'source env.sh && exec vllm serve m "${@}"' bash""",
        "sudo docker run --rm --network host --device /dev/kfd rocm/vllm vllm serve m",
        "podman run --net=host image --model m",
        "systemd-run --user --scope -p MemoryMax=64G vllm serve m",
    ],
)
def test_a_wrapper_that_passes_our_flags_on_is_taken(text):
    assert list(parse_command(text)[0].argv) == shlex.split(text)
