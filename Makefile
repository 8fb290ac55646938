PYTHON ?= python3
HOST ?= 127.0.0.1
PORT ?= 8000
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt
PYTEST := env OPENBLAS_NUM_THREADS=1 $(BIN)/pytest --dist loadfile --no-loadscope-reorder

# The tests start hundreds of processes, each of which would otherwise compile our modules anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install install-dev run test test-slow test-postgres test-containers perf lint format docs

install: .venv/installed
install-dev: .venv/installed-dev

.venv/installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "tailtuner needs Python 3.11 or newer. Name one with: make PYTHON=python3.12")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(PIP) --editable .
	@touch $@

.venv/installed-dev: .venv/installed
	$(PIP) --editable '.[dev]'
	@touch $@

run: install
	@exec $(BIN)/tailtuner up --host $(HOST) --port $(PORT)

# More workers than cores, since tests also wait for loads and servers, and the slow ones most.
test: install-dev
	$(PYTEST) --numprocesses 3 -m 'not slow' $(ARGS)

test-slow: install-dev
	$(PYTEST) --numprocesses 4 -m 'slow and not containers' $(ARGS)

test-postgres: install-dev
	$(BIN)/python -m tests.support.on_postgres $(PYTEST) --numprocesses 3 -o testpaths=tests/console $(ARGS)

# In one process, since they share one build of the image. The first test waits for that.
test-containers: install-dev
	$(PYTEST) --timeout 1200 -m containers $(ARGS)

perf: install-dev
	$(BIN)/python -m tests.perf $(ARGS)

lint: install-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: install
	$(BIN)/python -m scripts.references

format: install-dev
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .
