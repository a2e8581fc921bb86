PYTHON ?= python3
BIN := .venv/bin
DEMO_READY := .venv/.demo-ready
READY := .venv/.ready

.PHONY: demo test lint bench package lower-bounds clean

demo: $(DEMO_READY)
	$(BIN)/busylog demo

test: $(READY)
	$(BIN)/pytest

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict -p busylog

bench: $(READY)
	$(BIN)/pip install --quiet -r requirements-dev.txt -r requirements-bench.txt
	$(BIN)/python benchmarks/speed.py

package:
	PYTHON=$(PYTHON) .ci/package

lower-bounds:
	PYTHON=$(PYTHON) .ci/lower-bounds

clean:
	rm -rf .venv .hypothesis .mypy_cache .pytest_cache .ruff_cache

$(DEMO_READY): pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint requirements-dev.txt -e '.[demo]'
	touch $@

$(READY): $(DEMO_READY)
	$(BIN)/pip install --quiet -r requirements-dev.txt 'moto[server]'
	touch $@
