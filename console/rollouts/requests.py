"""The options of a rollout."""

from benchmarks.engines.knobs import Knobs
from benchmarks.options import option
from benchmarks.units import DAY_S
from console.runs.requests import LoadRequest


class RolloutRequest(LoadRequest, frozen=True, kw_only=True):
    omits = ("workers",)

    target: str | None = option(
        group="change", metavar="NAME", help="the target to change; if it is stopped, it is started first"
    )
    knobs: Knobs = option(
        {},
        flag="--set",
        group="change",
        help="a new value for an engine knob",
        label="New settings",
        hint="Such as max_num_seqs=64. Blank starts the target, and checks the settings that it has.",
        description="Engine knobs, on top of those in force.",
    )
    launch: str = option(
        "",
        group="change",
        metavar="COMMAND",
        help="a new launch command; the knobs in force stay, unless it sets them",
        label="New command",
        hint="Blank keeps the present one. The knobs in force stay, unless it sets them. Keys and tokens in it are "
        "stored encrypted, and a stored one is written as it is shown, such as $HF_TOKEN.",
        rows=3,
        description="A new command. The knobs in force stay, unless it sets them. Admins only.",
    )
    image: str = option(
        "",
        group="change",
        metavar="IMAGE",
        help="a new image, for Docker or a Deployment",
        label="New image",
        hint="For Docker or a Deployment, such as vllm/vllm-openai:v0.11.0. Blank keeps the present one.",
        description="A new image, for Docker or a Deployment. Admins only.",
    )
    real_traffic: bool = option(
        False,
        group="change",
        help="judge by the server's own metrics, and send no synthetic load",
        description="Judge by the server's own metrics, and send no synthetic load.",
    )
    wait_s: float | None = option(
        group="change",
        range=(1, 7 * DAY_S),
        subject="The wait",
        help="where GitOps or an operator owns the Deployment, wait this long for it to apply the change, and guard it",
        label="Wait for a commit",
        hint="Only where GitOps or an operator owns the Deployment. Blank: 2h.",
        description="Where GitOps or an operator owns the Deployment, how long to wait for it to apply the change. A "
        "proposal waits 2 hours by default, and a rollout fails with the patch.",
    )
    study: int | None = option(
        group="winner",
        help="apply this study's best settings, and by default use its SLO and load",
        description="Take its winner's knobs, and by default its SLO and load.",
    )
    choice: int | None = option(
        group="winner",
        help="apply this choice's winning command, image and knobs, and by default use its SLO and load",
        description="Take its winner's command, image and knobs, and by default its SLO and load.",
    )
