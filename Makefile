PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-fast test-soak test-vllm test-sglang test-ranks test-gateway test-quality hardware-test lint

demo: .venv/installed
	$(BIN)/inferfleet serve inventories/local.yaml -y

test: .venv/installed-dev
	$(BIN)/pytest --numprocesses 2 --dist worksteal --durations=10

test-fast: .venv/installed-dev
	$(BIN)/pytest tests/unit tests/local -m "not process and not long" --numprocesses logical --dist worksteal

test-soak: .venv/installed-dev
	$(BIN)/pytest tests/soak --numprocesses 2 --dist worksteal

test-vllm: .venv/installed-dev
	$(BIN)/pytest tests/vllm

test-sglang: .venv/installed-dev
	$(BIN)/pytest tests/sglang

test-ranks: .venv/installed-dev
	$(BIN)/pytest tests/ranks

test-gateway: .venv/installed-dev
	$(BIN)/pytest tests/gateway

test-quality: .venv/installed-dev
	$(BIN)/pytest tests/quality

hardware-test: .venv/installed
	$(if $(FLEET),,$(error Name a fleet file: make hardware-test FLEET=fleet.yaml))
	$(BIN)/python -m inferfleet.cli.acceptance $(if $(filter 1,$(YES)),-y) "$$FLEET"

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-logo
	$(BIN)/mypy

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("inferfleet needs Python 3.11 or newer: try make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	@touch $@

.venv/installed-dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[dev]'
	@touch $@ .venv/installed
