PYTHON ?= python3
BIN := .venv/bin
LOWEST := .venv/lowest
GROUPS := .venv/transformers4 .venv/sentence-transformers .venv/formats
QUICK := -m pytest -p tests.offline.plugin -m quick
PIP := $(BIN)/pip install --quiet --constraint constraints.txt
# Packages are installed uncompiled, so with this set every run would compile torch again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install demo quick test sweep platforms lowest lint wheel bench atlas

install: .venv/installed
	@$(BIN)/portkit upstream sync >/dev/null

.venv/installed: pyproject.toml constraints.txt
	@echo "Installing into .venv (1/3): the environment"
	@$(PYTHON) -m venv .venv
	@$(PIP) 'pip>=25.1'  # the first with dependency groups
	@# torch comes first, so that no other package pulls in a different build of it.
	@echo "Installing into .venv (2/3): torch, which is large and can take minutes"
	@$(PIP) --no-compile torch
	@echo "Installing into .venv (3/3): portkit and its other dependencies"
	@$(PIP) --no-compile --editable '.[dev]'
	@touch $@

# A dependency group stays out of the environment, where it would change what transformers does or how fast it starts.
# The tests that need one put its folder first on their path.
$(GROUPS) .venv/quantizers: .venv/%: .venv/installed
	rm -rf $@ $@.part
	$(BIN)/pip install --quiet --no-compile --no-deps --target $@.part --group $*
	mv $@.part $@

$(LOWEST)/installed: pyproject.toml
	@echo "Installing into $(LOWEST): each dependency at its lower bound"
	@$(PYTHON) -m venv $(LOWEST)
	@$(LOWEST)/bin/python tests/lowest.py >$(LOWEST)/pins.txt
	@$(LOWEST)/bin/python -m pip install --quiet --no-compile --only-binary :all: \
		--requirement $(LOWEST)/pins.txt --editable . hypothesis markdown-it-py pytest
	@touch $@

demo: install
	$(BIN)/portkit convert EleutherAI/pythia-70m

quick: install
	$(BIN)/python $(QUICK) $(ARGS)

test: install $(GROUPS)
	$(BIN)/portkit upstream build
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal $(ARGS)

.venv/ollama: .venv/installed
	micromamba create --quiet --yes --prefix $(CURDIR)/$@ --channel conda-forge 'ollama=0.24.0=cpu*'
	@touch $@

sweep: .venv/quantizers .venv/ollama
	$(MAKE) test ARGS="-m sweep $(ARGS)"

platforms: install
	$(BIN)/portkit upstream build
	$(BIN)/pytest -m platforms $(ARGS)

lowest: $(LOWEST)/installed
	@$(LOWEST)/bin/portkit upstream sync >/dev/null
	$(LOWEST)/bin/python $(QUICK) $(ARGS)

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

wheel: install
	HATCH_BUILD_HOOKS_ENABLE=true $(BIN)/python -m build --wheel --no-isolation

atlas: install
	$(BIN)/portkit upstream atlas --write $(ARGS)

bench: install
	$(BIN)/python -m benchmarks.speed $(ARGS)
	$(BIN)/python -m benchmarks.kernels
	$(BIN)/python -m benchmarks.memory
	$(BIN)/python -m benchmarks.merge
	$(BIN)/python -m benchmarks.verify
	$(BIN)/python -m benchmarks.stream
	$(BIN)/python -m benchmarks.release
	$(BIN)/python -m benchmarks.from_gguf
