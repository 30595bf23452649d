PYTHON ?= python3
BIN := .venv/bin
PIP_INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable
READY := .venv/.ready

.PHONY: install demo test test-slow lint format bench

install: $(READY)

$(READY): pyproject.toml setup.py constraints.txt $(wildcard cpp_wrappers/*)
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(PIP_INSTALL) '.[dev,export,tensorboard]'
	touch $@

demo: $(READY)
	$(BIN)/kpconv demo

test: $(READY)
	$(BIN)/pytest -m 'not slow'

# Triton is not in constraints.txt, because a CUDA build of torch pins its own.
test-slow: $(READY)
	$(BIN)/python -c 'import triton' 2>/dev/null || $(BIN)/python -m pip install --quiet --editable '.[test]' 'triton==3.6.0'
	$(BIN)/pytest -m slow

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
