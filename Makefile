PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

export HF_HUB_DISABLE_TELEMETRY = 1

.PHONY: demo test test-heavy lint bench

# A small real model on word problems, through a pool of two workers.
demo: $(VENV)/has-local
	$(BIN)/rollpool run arithmetic -n 16 --workers 2 --local \
		--model HuggingFaceTB/SmolLM2-360M-Instruct --sampling temperature=0 --max-tokens 160

# Most tests wait on other processes, so more run at once than there are cores.
test: $(VENV)/has-dev
	$(BIN)/pytest -q -n 3 --dist loadfile

test-heavy: $(VENV)/has-dev $(VENV)/has-local
	$(BIN)/pytest -q -n 3 --dist loadfile -m 'heavy or slow' -rfEs

# mypy reads PyTorch's types.
lint: $(VENV)/has-dev $(VENV)/has-local
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/has-dev
	$(BIN)/python bench/compare.py

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/has-%: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install -q -c constraints.txt -e '.[$*]'
	@touch $@
