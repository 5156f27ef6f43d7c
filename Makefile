PYTHON ?= python3
BIN := .venv/bin
# Workers take whole files in collection order, so the slow end-to-end files start first and the unit tests come last.
PYTEST := $(BIN)/pytest -n auto --dist loadfile --no-loadscope-reorder

.PHONY: run test test-production lint bench soak fuzz lock

run: .venv/runtime
	@$(BIN)/agent-reach-relay --demo $(ARGS)

test: .venv/development
	$(PYTEST) $(ARGS)

test-production: .venv/development
	$(PYTEST) --production $(ARGS)

lint: .venv/development
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	REACH_DATA_DIR=.mypy_cache/data $(BIN)/mypy
	$(BIN)/lint-imports --no-logo

bench: .venv/development .peers/installed
	$(BIN)/python -m benchmarks $(ARGS)

soak: .venv/development
	$(BIN)/python -m benchmarks.soak $(ARGS)

fuzz: .venv/development .peers/installed
	$(BIN)/python -m benchmarks.fuzz $(ARGS)

lock:
	uv pip compile --quiet --universal --python-version 3.11 --no-header --no-annotate pyproject.toml -o requirements.txt
	uv pip compile --quiet --universal --python-version 3.11 --no-header --no-annotate pyproject.toml --extra dev \
		--constraint requirements.txt -o requirements-dev.txt

.venv/runtime: requirements.txt pyproject.toml
	@echo "Installing into .venv"
	@$(PYTHON) -m venv .venv
	@$(BIN)/pip install --quiet --requirement requirements.txt --editable .
	@touch $@

.venv/development: .venv/runtime requirements-dev.txt
	@$(BIN)/pip install --quiet --requirement requirements-dev.txt
	@touch $@

# The peers of the benchmarks. pip compiles their bytecode as it installs them.
.peers/installed: benchmarks/requirements.txt
	$(PYTHON) -m venv .peers
	.peers/bin/pip install --quiet --requirement $<
	@touch $@
