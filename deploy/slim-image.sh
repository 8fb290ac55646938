#!/bin/bash
# The Dockerfile runs this on the virtual environment that it has installed, to halve its size.
# `make test-containers` tries each feature that loses files here, and `make perf ARGS=image` measures the result.
set -euo pipefail
python=$1/bin/python
cd "$1"/lib/python3*/site-packages

unused=(
    alembic mako sqlalchemy       # Optuna's storage. Our studies are in our own database.
    markdown-it-py mdurl pygments # Rich's Markdown and syntax colours.
    narwhals                      # Plotly's data frames.
    pip pycparser setuptools
)
"$python" -m pip uninstall --quiet --yes "${unused[@]}"

# Charts are drawn in the browser, so Plotly's Python is never run.
find plotly _plotly_utils -type f ! -path plotly/__init__.py ! -name plotly.min.js -delete
# Parts that nothing here imports. Of wcwidth, for Celery's interactive shell, only what it can do without.
rm -r django/contrib/{admin,admindocs,gis} ninja/static/ninja/redoc.* pydantic/v1
rm -r scipy/{cluster,datasets,fftpack,io,odr,signal} scipy/stats/{_unuran,_sobol_*.npz}
rm -rf numpy/{distutils,_core/_simd.*} wcwidth/{_wcwidth_c.*,table_grapheme_overrides/_known_*}
# Tests, translations (USE_I18N is off), and what only compilers, type checkers, debuggers and pip read.
find . -type d \( -name tests -o -name __pycache__ \) -prune -exec rm -r {} +
find . -type f -regextype posix-extended -regex '.*(\.(po|mo|a|c|h|pxd|pxi|pyx|pyi|map)|/RECORD)' -delete

# strip can damage a library that was patched for its wheel, as it does OpenBLAS. ldd then fails to load it.
find . -name '*.so' ! -path '*.libs/*' | while read -r library; do
    strip --strip-unneeded -o /tmp/stripped.so "$library" && ldd /tmp/stripped.so >/dev/null &&
        cp /tmp/stripped.so "$library" || echo "$library keeps its symbols."
done
for library in scipy.libs/*; do
    twin=numpy.libs/${library##*/}
    if cmp --quiet "$library" "$twin"; then ln --symbolic --force "../$twin" "$library"; fi
done

# Everything is compiled, since nothing can be cached later. Libraries keep only their bytecode, as `python -OO` makes it.
# We keep our source, because launchers send some of it to other machines.
compile=("$python" -X no_debug_ranges -m compileall -q -j 0)
"${compile[@]}" -b -o 2 -x /site-packages/tailtuner/ "$PWD"
"${compile[@]}" "$PWD/tailtuner"
find . -name '*.py' ! -path './tailtuner/*' -delete
find . -type d -empty -delete

# If a module of ours needs something that was cut, the build fails here.
TAILTUNER_HOME=$(mktemp -d) DJANGO_SETTINGS_MODULE=console.settings "$python" -B -P - <<'PYTHON'
import importlib, pkgutil, django, tailtuner

tailtuner.prefer_own_packages()
django.setup()
for module in pkgutil.walk_packages(tailtuner.__path__):
    if not module.name.endswith("__main__"):
        importlib.import_module(module.name)
PYTHON
