"""The flags of the commands that change what a target serves."""

from console.rollouts.requests import RolloutRequest
from typing import Any

from console.cli.flags import add_load, add_flags, add_command


def add_rollout(commands: Any) -> None:
    parser = add_command(
        commands,
        "rollout",
        "rollouts:rollout",
        "apply new settings to a managed target, and roll them back if they fail",
        "# Exit status 0 if it is promoted, 99 if it is rolled back, and 98 if it waits for a decision",
        "tailtuner rollout --target prod --set max_num_seqs=64 --slo 'e2e:p99<=2s' --rate 10 --duration 1m",
        "# The winner of a study, watched under the traffic that the target gets anyway",
        "tailtuner rollout --target prod --study 3 --real-traffic --duration 10m",
        "# A trace plays whole, before and after, so choose a busy part of a long one",
        "tailtuner rollout --target prod --study 3 --trace week.csv --from 36h --to 2170m",
        "# Undo",
        "tailtuner target history prod",
        "tailtuner rollout --target prod --return-to 4",
    )
    add_flags(parser, RolloutRequest, "change")
    add_flags(which := parser.add_mutually_exclusive_group(), RolloutRequest, "winner")
    which.add_argument("--return-to", type=int, metavar="SETTING", help="restart with earlier knobs, with no watch")
    which.add_argument("--promote", type=int, metavar="ROLLOUT", help="keep the settings of one that paused")
    which.add_argument("--roll-back", type=int, metavar="ROLLOUT", help="undo one that paused")
    which.add_argument("--watch-again", type=int, metavar="ROLLOUT", help="give one that paused another look")
    add_load(parser, RolloutRequest)
