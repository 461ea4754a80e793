# Every target installs what it needs, at the versions in requirements/.
PYTHON ?= python3
VENV ?= .venv
PEERS ?= .venv-peers
BIN := $(VENV)/bin
UV := $(BIN)/uv
INSTALL := $(UV) pip install --quiet --compile-bytecode --no-deps
LOCK := $(UV) pip compile --quiet --universal --python-version 3.11 --no-header --no-annotate

export DO_NOT_TRACK := 1

.PHONY: run serve install quick test lint faults fuzz bench rehearse stock-client s3-server lock

run: install
	$(BIN)/nra-pipeline build gpt2-weights

serve: install
	exec $(BIN)/nra-pipeline serve

install: $(VENV)/.runtime

rehearse: install
	$(BIN)/nra-pipeline rehearse "$(TO)"

quick: $(VENV)/.dev
	$(BIN)/pytest -n 3 --dist worksteal -m "not slow" $(ARGS)

# Some tests wait for minutes, for a schedule, a lease or a slow link, so it takes four workers to fill two cores.
test: $(VENV)/.dev
	$(BIN)/pytest -n 4 --dist loadfile --no-loadscope-reorder $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

faults: $(VENV)/.dev
	$(BIN)/pytest -n 2 --long tests/faults tests/publish/test_interruptions.py tests/storage/test_archives.py $(ARGS)

fuzz: $(VENV)/.dev
	$(BIN)/python -m tests.fuzz.run $(ARGS)

bench: $(VENV)/.dev $(PEERS)/.peers
	$(BIN)/python -m benchmarks --peers $(PEERS)/bin/python $(ARGS)

# It is built from source, and needs cargo, pkg-config and libfuse3-dev.
stock-client: $(UV)
	$(INSTALL) --python $(BIN)/python nra==1.0.2

s3-server: .venv-s3/bin/weed

.venv-s3/bin/weed:
	micromamba create -q -y -p "$(CURDIR)/.venv-s3" -c conda-forge seaweedfs=4.18

lock: $(UV)
	$(LOCK) pyproject.toml --all-extras --group test --group lint -o requirements/dev.txt
	$(LOCK) pyproject.toml --extra dask --extra s3 -c requirements/dev.txt -o requirements/runtime.txt
	$(LOCK) --group peers --override requirements/peers-overrides.txt -c requirements/dev.txt -o requirements/peers.txt

$(UV):
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --disable-pip-version-check uv==0.13.15

$(VENV)/.runtime: requirements/runtime.txt pyproject.toml | $(UV)
	$(INSTALL) --python $(BIN)/python -r requirements/runtime.txt -e .
	touch $@

$(VENV)/.dev: requirements/dev.txt | $(VENV)/.runtime
	$(INSTALL) --python $(BIN)/python -r requirements/dev.txt
	touch $@

$(PEERS)/.peers: requirements/peers.txt | $(UV)
	$(UV) venv --quiet --allow-existing --python $(BIN)/python $(PEERS)
	$(INSTALL) --python $(PEERS)/bin/python -r requirements/peers.txt
	touch $@
