# Each target sets up what it needs in .venv. Only python3 (3.11 or later), pip and make are required.
PYTHON ?= python3
BIN := .venv/bin

# Python starts several times slower with no bytecode, and the tests start it often.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint lock

demo: .venv/installed
	@$(BIN)/tensordrift demo

test: .venv/installed-dev
	$(BIN)/pytest -n 2 --dist loadgroup

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

lock: $(BIN)/python
	$(BIN)/pip install --quiet uv
	$(BIN)/uv pip compile pyproject.toml --extra dev --universal --python-version 3.11 --no-annotate \
		--custom-compile-command "make lock" --quiet --output-file requirements.lock

# The writer by itself, on the oldest versions that it supports. PyPI has that torch only with 2 GB of CUDA.
.venv-old: capture/pyproject.toml
	micromamba create --yes --quiet --prefix $(CURDIR)/$@ --channel conda-forge \
		python=3.9 "pytorch=2.1.*=cpu_generic*" numpy=1.23 pip
	$@/bin/pip install --quiet jax==0.4.30 "numpy==1.23.*" --editable ./capture
	@touch $@

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml requirements.lock | $(BIN)/python
	$(BIN)/pip install --quiet --constraint requirements.lock --editable .
	@touch $@

.venv/installed-dev: pyproject.toml requirements.lock | $(BIN)/python
	$(BIN)/pip install --quiet --constraint requirements.lock --editable '.[dev]'
	@touch $@ .venv/installed
