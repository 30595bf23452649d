PYTHON ?= python3
BIN := .venv/bin
PIP_INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable
READY := .venv/.ready
# A process for each core, with one thread each.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -n auto --maxprocesses 4 --dist loadfile

.PHONY: install demo test test-slow fuzz lint format bench

install: $(READY)

$(READY): pyproject.toml setup.py constraints.txt $(wildcard cpp_wrappers/*.* cpp_wrappers/*/*)
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(PIP_INSTALL) '.[dev,export,tensorboard]'
	touch $@

demo: $(READY)
	$(BIN)/kpconv demo

test: $(READY)
	$(PYTEST) -m 'not slow'

# The last line runs the kernels and the trainer again, on all the threads.
# Triton is not in constraints.txt, because a CUDA build of torch pins its own.
test-slow: $(READY)
	$(BIN)/python -c 'import triton' 2>/dev/null || $(BIN)/python -m pip install --quiet --editable '.[test]' 'triton==3.6.0'
	$(PYTEST) -m slow
	$(BIN)/pytest -m 'not slow' tests/ops tests/nn tests/training/test_training.py

fuzz: $(READY)
	PYTHONPATH=tests/io:tests/products $(BIN)/python tests/fuzz.py $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(READY)
	$(BIN)/ruff check --fix --select I .
	$(BIN)/ruff format .

.venv/.peers: $(READY)
	$(PIP_INSTALL) '.[bench]'
	touch $@

bench: .venv/.peers
	@$(BIN)/python benchmarks/speed.py $(ARGS)
