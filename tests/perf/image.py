"""What the Dockerfile adds to its base image, against the same install with nothing cut. It needs podman."""

import tempfile
import time
from pathlib import Path
from statistics import median

from tests.support.podman import BASE, IMAGE, PULLS, Podman
from tests.support.stack import MissingProgram

UNCUT = f"""
FROM {BASE} AS build
COPY . /source
RUN python -m venv /opt/tailtuner && /opt/tailtuner/bin/pip install --no-cache-dir -c /source/constraints.txt /source
FROM {BASE}
RUN apt-get update && apt-get install --yes --no-install-recommends openssh-client && rm -rf /var/lib/apt/lists/*
COPY --from=build /opt/tailtuner /opt/tailtuner
ENV PATH=/opt/tailtuner/bin:$PATH TAILTUNER_HOME=/tmp/home
"""


def measure():
    try:
        podman = Podman()
    except MissingProgram as missing:
        yield "The image", f"not measured: {missing}", "", None
        return
    with podman, tempfile.TemporaryDirectory() as folder:
        (dockerfile := Path(folder, "Dockerfile")).write_text(UNCUT)
        images = podman.build("tailtuner:uncut", dockerfile), podman.build(IMAGE)
        base_mb = podman.size_bytes(BASE) / 1e6
        uncut_mb, ours_mb = (podman.size_bytes(image) / 1e6 - base_mb for image in images)
        uncut_s, ours_s = _command_times_s(podman, images)
    yield f"The base ({BASE if PULLS else 'a stand-in'})", f"{base_mb:.1f} MB", "", None
    yield "Added with nothing cut", f"{uncut_mb:.1f} MB", "", None
    yield "Added by the Dockerfile", f"{ours_mb:.1f} MB", f"{uncut_mb / 2:.1f} MB", ours_mb <= uncut_mb / 2
    yield "`tailtuner runs` on a read-only root", f"{ours_s:.2f} s, and {uncut_s:.2f} s with nothing cut", "", None


def _command_times_s(podman, images):
    """The images take turns. The first turn creates the database, so it is left out."""
    flags = ["--detach", "--read-only", "--network", "none", "--env", "TAILTUNER_HOME=/tmp/home"]
    times_s = {podman("run", *flags, image, "sleep", "infinity"): [] for image in images}
    for _ in range(10):
        for container, taken_s in times_s.items():
            began_at = time.monotonic()
            podman("exec", container, "tailtuner", "runs")
            taken_s.append(time.monotonic() - began_at)
    return [median(taken_s[1:]) for taken_s in times_s.values()]
