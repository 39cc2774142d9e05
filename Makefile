PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/pip install --quiet --constraint constraints.txt
# Packages are installed uncompiled, so with this set every run would compile torch again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install demo test lint bench

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	@# torch comes first, so that no other package pulls in a different build of it.
	$(PIP) --no-compile torch
	$(PIP) --no-compile --editable '.[dev]'
	touch $@

# Conversion supports transformers 4.57.6 too. Tests put this folder ahead of the installed version.
.venv/transformers4: .venv/installed constraints-transformers4.txt
	rm -rf $@ $@.part
	$(BIN)/pip install --quiet --no-compile --no-deps --target $@.part --requirement constraints-transformers4.txt
	mv $@.part $@

demo: install
	$(BIN)/portkit convert EleutherAI/pythia-70m

test: install .venv/transformers4
	$(BIN)/portkit upstream sync
	$(BIN)/portkit upstream build
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

bench: install
	$(BIN)/python -m benchmarks.speed $(ARGS)
	$(BIN)/python -m benchmarks.memory
