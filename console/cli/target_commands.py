"""The flags of `tailtuner target`."""

from console.targets.requests import TargetRequest
from typing import Any

from console.cli.flags import add_flags, add_json, add_server, add_command, add_actions
from console.cli.flags import add_command


def add_target(commands: Any) -> None:
    actions = add_actions(commands, "target", "store, list and stop targets")
    add = add_command(
        actions,
        "add",
        "targets:add",
        "store a target",
        "tailtuner target add prod --url http://gpu-host:8000 --gpu-model H100 --gpu-count 2 --price-per-hour 5.6",
        "tailtuner target add staging --launch 'vllm serve MODEL' --set max_num_seqs=64",
    )
    add.add_argument("name")
    add_server(add, TargetRequest)
    add_flags(add, TargetRequest, "target")
    add_flags(add.add_argument_group("for factsheets"), TargetRequest, "notes")
    add_json(add)
    add_json(add_command(actions, "list", "targets:listing", "list the targets", "tailtuner target list --json"))
    _add_serving_actions(actions)


def _add_serving_actions(actions: Any) -> None:
    summaries = {
        "stop": "stop the server that a rollout left serving",
        "restore": "bring a serving target back to its settings in force",
        "history": "list every setting that a target has had",
    }
    for name, summary in summaries.items():
        parser = add_command(actions, name, f"targets:{name}", summary, f"tailtuner target {name} prod")
        parser.add_argument("name")
        add_json(parser)
    summary = "test the connection; only a server on the worker's own machine is started for it"
    parser = add_command(actions, "test", "targets:test", summary, "tailtuner target test prod")
    parser.add_argument("name")
    add_json(parser)
