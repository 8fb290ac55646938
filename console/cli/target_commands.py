"""The flags of `tailtuner target`."""

from typing import Any

from console.cli import flags
from console.cli.flags import add_command


def add_target(commands: Any) -> None:
    actions = flags.add_actions(commands, "target", "store, list and stop targets")
    add = add_command(
        actions,
        "add",
        "targets:add",
        "store a target",
        "tailtuner target add prod --url http://gpu-host:8000 --gpu-model H100 --gpu-count 2 --price-per-hour 5.6",
        "tailtuner target add staging --launch 'vllm serve MODEL' --set max_num_seqs=64",
    )
    add.add_argument("name")
    flags.add_server(add, stored=False)
    flags.add_idle(add)
    add.add_argument("--gpu-model", default="")
    add.add_argument("--gpu-count", type=int)
    add.add_argument("--queue", default="", help="of the workers that run its jobs (default: default)")
    add.add_argument("--gpu-set", default="", help="targets that give the same name take turns")
    add.add_argument("--serve-at", default="", metavar="HOST:PORT", help="after a rollout (default: on loopback)")
    notes = add.add_argument_group("for factsheets")
    notes.add_argument("--model-revision", default="", metavar="TEXT", help="such as the commit of the weights")
    notes.add_argument("--intended-use", default="", metavar="TEXT", help="what this deployment is for")
    notes.add_argument("--limits", default="", metavar="TEXT", help="what it should not be relied on for")
    flags.add_json(add)
    flags.add_json(add_command(actions, "list", "targets:listing", "list the targets", "tailtuner target list --json"))
    _add_serving_actions(actions)


def _add_serving_actions(actions: Any) -> None:
    summaries = {
        "stop": "stop the server that a rollout left serving",
        "restore": "bring a serving target back to its settings in force",
        "history": "list every setting that a target has had",
    }
    for name, summary in summaries.items():
        parser = flags.add_command(actions, name, f"serving:{name}", summary, f"tailtuner target {name} prod")
        parser.add_argument("name")
        flags.add_json(parser)
    summary = "test the connection; only a server on the worker's own machine is started for it"
    parser = flags.add_command(actions, "test", "checks:test", summary, "tailtuner target test prod")
    parser.add_argument("name")
    flags.add_json(parser)
