# Each target does its own set-up in .venv, and needs only Python 3.11 or newer.
PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --editable

.PHONY: demo test lint bench clean

demo: .venv/has-base
	$(BIN)/foreshape infer examples/decoder.onnxtxt

test: .venv/has-dev
	$(BIN)/python -m pytest -q

lint: .venv/has-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy --strict
	$(BIN)/lint-imports

# For some suites only: make bench SUITES="infer scale"
bench: .venv/has-bench
	$(BIN)/python -m benchmarks $(SUITES)

clean:
	rm -rf .venv build dist .*_cache

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/has-base: pyproject.toml | $(BIN)/pip
	$(INSTALL) .
	@touch $@

.venv/has-dev .venv/has-bench: .venv/has-%: pyproject.toml | $(BIN)/pip
	$(INSTALL) ".[$*]"
	@touch $@
