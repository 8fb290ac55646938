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
install litellm 'litellm[proxy]==1.108.*'
bash scripts/install-test-vllm.sh .venv-vllm
