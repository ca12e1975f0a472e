PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/python -m pytest --numprocesses 2 --dist loadfile

.PHONY: compiled demo lint test test-all test-thorough tools

demo: .venv/.runtime
	$(BIN)/otel-rl-trace demo $(ARGS)

test: compiled
	$(PYTEST) -m 'not slow' $(ARGS)

test-all: compiled test
	$(PYTEST) -m 'slow and not thorough' $(ARGS)

test-thorough: compiled
	$(PYTEST) -m thorough $(ARGS)

# The tests start hundreds of processes, which may not be allowed to keep bytecode.
compiled: .venv/.dev
	$(BIN)/python -m compileall -q otel_rl_trace exporters

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The outside programs that some tests need. Without them, those tests are skipped.
tools:
	PYTHON=$(PYTHON) .ci/install-tools

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.runtime: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable .
	touch $@

.venv/.dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable '.[dev]'
	touch $@ .venv/.runtime
