PYTHON ?= python3
BIN := .venv/bin
PROMPT ?= Write a Python function that checks whether a number is prime, and explain how it works.

.PHONY: demo test test-fast lint gpu

demo: .venv/demo-installed
	$(BIN)/tokentiming generate --max-tokens 200 "$(PROMPT)"

test: .venv/dev-installed
	$(BIN)/pytest

test-fast: .venv/dev-installed
	$(BIN)/pytest -m "not slow"

lint: .venv/dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# With the Python that is at hand, since a GPU machine has its own build of torch.
gpu:
	$(PYTHON) -c "import torch; assert torch.cuda.is_available(), 'This needs a CUDA GPU.'"
	PYTHONPATH=src $(PYTHON) -m pytest tests/gpu; tests=$$?; \
	PYTHONPATH=src PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True $(PYTHON) scripts/gpu_benchmark.py \
	&& exit $$tests

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/demo-installed: PACKAGE := .
.venv/dev-installed: PACKAGE := .[dev]
.venv/demo-installed .venv/dev-installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --constraint constraints.txt --editable "$(PACKAGE)"
	touch $@
