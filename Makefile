PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
INSTALLED_CORE := .venv/.installed-core
# Tiny models gain nothing from threads, so the cores go to separate workers.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal

.PHONY: install quickstart test test-slow test-cuda test-all lint docs bench results
.PHONY: gpu-check gpu-install gpu-bench gpu-tests gpu-compiled

install: $(INSTALLED)

$(INSTALLED): setup.py constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev,bench,docs]'
	touch $@ $(INSTALLED_CORE)

# fw without any extra. The other targets add the rest to the same environment.
$(INSTALLED_CORE): setup.py constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable .
	touch $@

quickstart: $(INSTALLED_CORE)
	$(BIN)/fw train --config experiments/quickstart.jsonnet --logdir runs/

test: install
	$(PYTEST) -m 'not slow and not cuda'

test-slow: install
	$(PYTEST) -m slow

test-cuda: install
	$(PYTEST) -m cuda tests/cuda

test-all: install
	$(PYTEST) --exhaustive

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Writes site/. `.venv/bin/mkdocs serve` shows it, with its search.
docs: install
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build --strict

bench: install
	$(BIN)/python -m tools.bench

results: install
	$(BIN)/python -m tools.results

# These use $(PYTHON) as it is, and download nothing. Each part has 8 minutes, and a log in $(OUT).
OUT ?= runs/gpu-check
PRESENT := set -o pipefail; PYTHONPATH=$(abspath $(OUT))/site$${PYTHONPATH:+:$$PYTHONPATH} \
	HF_HUB_OFFLINE=1 PYTHONUNBUFFERED=1
GPU_PYTEST := $(PRESENT) OMP_NUM_THREADS=1 timeout --signal INT --kill-after 10 470 \
	$(PYTHON) -m pytest tests/cuda -v --numprocesses auto --maxprocesses 8 --dist worksteal
gpu-%: SHELL := bash

gpu-check:
	$(MAKE) --keep-going gpu-bench gpu-tests gpu-compiled

# Beside the logs, and not into that Python. fw finds its components through its entry points.
gpu-install:
	$(PYTHON) -m pip install --quiet --no-index --no-deps --no-build-isolation --upgrade \
		--target $(OUT)/site .

gpu-bench: gpu-install
	$(PRESENT) $(PYTHON) -m tools.gpu_check --experiments $(FLAGS) | tee $(OUT)/benchmarks.md

gpu-tests: gpu-install
	$(GPU_PYTEST) -k 'not compiled' | tee $(OUT)/tests.log

gpu-compiled: gpu-install
	$(GPU_PYTEST) -k compiled | tee $(OUT)/compiled.log
