# Every target sets up what it needs. Only Python 3.15+ and make are assumed.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Without bytecode every start-up compiles its imports again.
unexport PYTHONDONTWRITEBYTECODE
export PATH := $(abspath $(VENV))/programs/bin:$(PATH)

.PHONY: demo test test-long test-packaging test-live test-llama lint bench constraints programs

demo: $(VENV)/.core
	@$(BIN)/goppi demo

test: $(VENV)/.dev programs
	$(BIN)/pytest -n 2 -m "not long"

test-long: $(VENV)/.dev programs
	$(BIN)/pytest -n 2 -m long

# A wheel and a git URL, each extra alone, and the lower bounds.
test-packaging: $(VENV)/.dev programs
	$(BIN)/python scripts/check_packaging.py

# Needs ANTHROPIC_API_KEY, and spends up to about $1.
test-live: $(VENV)/.dev
	@test -n "$$ANTHROPIC_API_KEY" || { echo "Set ANTHROPIC_API_KEY. This spends up to about one dollar." >&2; exit 2; }
	$(BIN)/pytest live

# The demo against a real local model. Needs micromamba, and downloads about 4 GB.
LLAMA ?= $(VENV)/llama
test-llama: $(VENV)/.dev
	tests/llama/prepare.sh "$(LLAMA)"
	GOPPI_LLAMA="$$(cd "$(LLAMA)" && pwd)" $(BIN)/pytest -s tests/test_llama.py

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict
	$(BIN)/lint-imports

# Each benchmark makes the venvs that it needs. See `--help` for a shorter run.
BENCHMARKS ?= speed matrix startup resume bill faults teams scaling large_store pages service cluster
bench: $(VENV)/.dev programs
	@missed=; for name in $(BENCHMARKS); do $(BIN)/python -m bench.$$name || missed="$$missed $$name"; done; \
	test -z "$$missed" || { echo "Missed a target or failed:$$missed" >&2; exit 1; }

programs:
	@scripts/programs.sh $(VENV)/programs bubblewrap postgresql temporalio-cli

constraints:
	$(PYTHON) -m venv --clear $(VENV)
	$(BIN)/pip install --quiet -e ".[dev]"
	echo '# The versions that `make` and CI install. Refresh with `make constraints`.' > constraints.txt
	$(BIN)/pip freeze --exclude-editable >> constraints.txt

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 15) and "goppi needs Python 3.15+: make PYTHON=python3.15")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.core: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/pip install --quiet -c constraints.txt -e .
	@touch $@

$(VENV)/.dev: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/pip install --quiet -c constraints.txt -e ".[dev]"
	@touch $@
