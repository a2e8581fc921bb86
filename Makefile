PYTHON ?= python3
BIN := .venv/bin
DEMO_READY := .venv/.demo-ready
READY := .venv/.ready
# Compiling every installed module takes longer than the install. Python does it for those that are used.
INSTALL := $(BIN)/pip install --quiet --no-compile
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow lint docs bench gpu wheels package lower-bounds newest-python clean

demo: $(DEMO_READY)
	$(BIN)/busylog demo

test: $(READY)
	$(BIN)/pytest --numprocesses 4 --dist worksteal -m "not slow"

test-slow: $(READY)
	$(BIN)/pytest --numprocesses 3 --dist worksteal --timeout 900 -m slow

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict -p busylog

docs: $(READY)
	$(INSTALL) -r requirements-dev.txt -r requirements-docs.txt
	$(BIN)/sphinx-build --quiet --fresh-env --fail-on-warning --nitpicky --conf-dir docs . build/docs
	@echo Open build/docs/docs/index.html

bench: $(READY)
	$(INSTALL) -r requirements-dev.txt -r requirements-bench.txt
	$(BIN)/python benchmarks/speed.py

# With no .venv, a Python that has torch is used as it is, so that no network is needed.
gpu:
	@if [ ! -e $(READY) ] && $(PYTHON) -c 'import torch' 2>/dev/null; then $(PYTHON) benchmarks/gpu.py $(ARGS); \
	else $(MAKE) $(READY) && $(BIN)/python benchmarks/gpu.py $(ARGS); fi

# What `make gpu` needs beside torch and its usual company, for a machine with no network.
FOR_PYTHON ?= 3.12
WHEELS ?= anyio click google-crc32c msgspec psutil pytest pytest-timeout rich wandb
wheels:
	$(PYTHON) -m pip download --quiet --dest wheels --only-binary :all: --python-version $(FOR_PYTHON) \
		--constraint requirements-dev.txt $(WHEELS)

package:
	PYTHON=$(PYTHON) .ci/package

lower-bounds:
	.ci/lower-bounds $(ARGS)

newest-python:
	.ci/newest-python $(ARGS)

clean:
	rm -rf build .venv .hypothesis .mypy_cache .pytest_cache .ruff_cache

$(DEMO_READY): pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) --constraint requirements-dev.txt --upgrade pip
	$(INSTALL) --constraint requirements-dev.txt -e '.[demo]'
	touch $@

$(READY): $(DEMO_READY)
	$(INSTALL) -r requirements-dev.txt 'moto[s3]'
	touch $@
