PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet torch==2.13.0

.PHONY: demo test lint bench

demo: .venv/dev
	$(BIN)/rowforge run dlrm

test: .venv/dev
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/bench
	$(BIN)/rowforge bench dlrm

.venv/dev: pyproject.toml
	$(PYTHON) -m venv .venv
	$(INSTALL) --editable '.[dev]'
	touch $@

.venv/bench: .venv/dev
	$(INSTALL) --editable '.[bench]'
	$(BIN)/pip uninstall --quiet --yes openvino-telemetry
	touch $@
