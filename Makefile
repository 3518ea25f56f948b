PYTHON ?= python3
CONFIG ?= examples/models.yaml
BIN := .venv/bin

.PHONY: serve test test-gpu lint bench

serve: .venv/installed
	$(BIN)/bulkhead serve $(CONFIG)

test: .venv/installed
	$(BIN)/pytest --numprocesses 2 --dist loadfile --durations 25

test-gpu: .venv/installed
	$(BIN)/pytest -m gpu

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# With a peer: make bench ARGS="--peer-command 'llama-server --port {port} ...'"
bench: .venv/installed
	$(BIN)/python -m benchmarks.throughput $(ARGS)

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt --editable '.[dev]'
	touch $@
