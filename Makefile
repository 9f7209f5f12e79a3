PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test test-versions lint docs benchmarks

demo: $(VENV)/installed
	$(BIN)/dimpipe run configs/digits.yaml

test: $(VENV)/installed
	OPENBLAS_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist loadfile

# The oldest declared dependencies on Python 3.11, and the newest on 3.13, each installed afresh.
test-versions:
	.ci/installed oldest -n 2 --dist loadfile
	.ci/installed newest -n 2 --dist loadfile

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/installed
	$(BIN)/dimpipe steps --markdown > docs/reference/steps.md

# The peers get an environment of their own: Dask imports whatever array libraries it finds.
benchmarks: $(VENV)/installed .venv-peers/installed
	$(BIN)/python -m benchmarks --peers .venv-peers/bin/python $(CASES)

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@

.venv-peers/installed: pyproject.toml
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/python -m pip install --quiet --editable ".[benchmarks]"
	touch $@
