PYTHON ?= python3
PEER_PYTHON ?= python3.14
BIN := .venv/bin

.PHONY: demo test test-unit kafka lint bench

demo: .venv/installed  ## Run the daemon on an embedded broker with simulated payments
	$(BIN)/streamlogit demo

test: .venv/installed-dev  ## Run the tests; those on Apache Kafka need Java 25 and Maven 3.10
	$(BIN)/python deploy/compile_kernels.py
	$(BIN)/pytest --numprocesses=3 --dist=loadfile

test-unit: .venv/installed-dev  ## Run the tests that need no broker
	$(BIN)/python deploy/compile_kernels.py
	$(BIN)/pytest --numprocesses=2 --dist=loadfile --ignore=tests/integration

kafka: .venv/installed  ## Run Apache Kafka on 127.0.0.1:9092, with the topics of config.toml
	$(BIN)/python -m benchmarks.harness.kafka transactions chargebacks

lint: .venv/installed-dev  ## Check style, types and the direction of imports
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/installed-bench  ## Measure speed against the peers; ROWS=json selects rows
	$(BIN)/python -m benchmarks $(ROWS)

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 15) and \
		"streamlogit needs Python 3.15 or later: try make PYTHON=python3.15")'
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check --editable .
	@touch $@

.venv/installed-dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check --editable '.[dev]'
	@touch $@ .venv/installed

.venv/installed-bench: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check --editable '.[dev,bench]'
	$(PEER_PYTHON) -m venv .venv/peers
	.venv/peers/bin/pip install --quiet --disable-pip-version-check --group peers
	@touch $@ .venv/installed .venv/installed-dev
