PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint bench setup

# The demo needs only the package, at the pinned versions.
demo: $(VENV)/.package
	$(BIN)/gradmeter demo

test: setup
	$(BIN)/pytest

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: setup
	$(BIN)/python -m benchmarks

setup: $(VENV)/.development

$(VENV)/.package: pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --constraint requirements-dev.txt --editable .
	touch $@

$(VENV)/.development: $(VENV)/.package
	$(BIN)/pip install --requirement requirements-dev.txt
	touch $@
