#!/usr/bin/env bash
# Installs the load generators and the proxy that `make perf` measures beside tailtuner, each in an environment of its own.
set -euo pipefail
cd "$(dirname "$0")/.."

install() {
    "${PYTHON:-python3}" -m venv ".venv-$1"
    ".venv-$1/bin/pip" install --quiet --disable-pip-version-check "${@:2}"
}
install aiperf 'aiperf==0.13.*'
install guidellm 'guidellm==0.8.*' torch==2.13.0
# The Rust client is one file of the makers' own wheel, and needs none of its dependencies.
install vllm-rs --no-deps --no-compile --only-binary :all: vllm==0.32.0
ln -sfr .venv-vllm-rs/lib/python*/site-packages/vllm/vllm-rs .venv-vllm-rs/bin/
install litellm 'litellm[proxy]==1.108.*'
bash scripts/install-test-vllm.sh .venv-vllm

PYTHON=${NEWER_PYTHON:-python3.12}
"$PYTHON" -c 'import sys; sys.exit(sys.version_info < (3, 12))' ||
    { echo "inference-perf needs Python 3.12 or newer. Name one in NEWER_PYTHON; the other peers are installed." >&2 && exit 1; }
install inference-perf 'inference-perf==0.7.*'
