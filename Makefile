PYTHON ?= python3
CONFIG ?= examples/models.yaml
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/pip install --constraint constraints.txt --editable

.PHONY: serve test test-gpu test-cluster test-install lint bench bench-gpu

serve: $(VENV)/runtime
	$(BIN)/bulkhead serve $(CONFIG)

test: $(VENV)/dev
	$(BIN)/pytest --numprocesses 3 --dist loadfile

test-gpu: $(VENV)/dev
	$(BIN)/pytest -m gpu

# In namespaces of its own: Ray can reach nothing but loopback, and no process outlives the run.
test-cluster: $(VENV)/dev
	unshare --map-root-user --net --pid --kill-child --mount-proc \
		sh -c 'ip link set lo up && $(BIN)/pytest -m cluster tests/router/test_cluster.py $(ARGS)'

test-install:
	$(PYTHON) tests/check_install.py wheel
	$(PYTHON) tests/check_install.py git

lint: $(VENV)/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# With a peer: make bench ARGS="--peer-command 'llama-server --port {port} ...'"
bench: $(VENV)/dev
	$(BIN)/python -m benchmarks.throughput $(ARGS)

bench-gpu: $(VENV)/dev
	$(BIN)/python -m benchmarks.gpu $(ARGS)
	$(BIN)/pytest -m gpu -k cuda_fault

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/runtime: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) .
	touch $@

$(VENV)/dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) '.[dev,ray]'
	touch $@ $(VENV)/runtime
