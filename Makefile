PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
# Tiny models gain nothing from threads, so the cores go to separate workers.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal

.PHONY: install quickstart test test-slow test-cuda test-all lint bench results gpu-check

install: $(INSTALLED)

$(INSTALLED): setup.py constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev,bench]'
	touch $@

quickstart: install
	$(BIN)/fw train --config experiments/quickstart.jsonnet --logdir runs/

test: install
	$(PYTEST) -m 'not slow and not cuda'

test-slow: install
	$(PYTEST) -m slow

test-cuda: install
	$(PYTEST) -m cuda

test-all: install
	$(PYTEST) --exhaustive

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: install
	$(BIN)/python -m tools.bench

results: install
	$(BIN)/python -m tools.results

gpu-check: install
	$(PYTEST) --exhaustive -m cuda
	$(BIN)/python -m tools.gpu_check --experiments
