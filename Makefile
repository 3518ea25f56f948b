PYTHON ?= python3
CONFIG ?= examples/models.yaml
BIN := .venv/bin

.PHONY: serve test test-gpu lint bench bench-gpu

serve: .venv/runtime
	$(BIN)/bulkhead serve $(CONFIG)

test: .venv/dev
	$(BIN)/pytest --numprocesses 2 --dist loadfile

test-gpu: .venv/dev
	$(BIN)/pytest -m gpu

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# With a peer: make bench ARGS="--peer-command 'llama-server --port {port} ...'"
bench: .venv/dev
	$(BIN)/python -m benchmarks.throughput $(ARGS)

bench-gpu: .venv/dev
	$(BIN)/python -m benchmarks.gpu $(ARGS)
	$(BIN)/pytest -m gpu -k cuda_fault

.venv/runtime: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt --editable .
	touch $@

.venv/dev: .venv/runtime
	$(BIN)/pip install --constraint constraints.txt --editable '.[dev]'
	touch $@
