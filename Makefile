PYTHON ?= python3
VENV ?= .venv
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
BIN := $(VENV)/bin
NATIVE_SOURCES := $(shell find csrc -type f -not -name '*.pyc')
FORMATTED_SOURCES := $(shell find csrc tests -name '*.cpp' -o -name '*.h' -o -name '*.cu' -o -name '*.cuh')

.PHONY: demo test test-real-model test-all test-oldest lint install

demo: install
	$(BIN)/hf-paged generate --model $(MODEL) --prompts examples/prompts.jsonl --max-new-tokens 64

# Two processes of one thread each finish in about half the time of one with two.
test: install
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist loadfile

test-real-model: install
	$(BIN)/pytest -m slow tests/test_real_model.py

test-all: test test-oldest
	$(BIN)/pip install --quiet -r requirements/dev.txt -r requirements/clients.txt
	$(BIN)/pytest -m slow

# pytest would find the newer huggingface-hub's plugin, and fail to import it from the older one.
test-oldest: install
	rm -rf build/oldest
	$(BIN)/pip install --quiet --no-deps --target build/oldest -r requirements/oldest.txt
	PYTHONPATH=$(CURDIR)/build/oldest PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 $(BIN)/pytest --ignore tests/cuda --ignore tests/ops

lint: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	@$(BIN)/clang-format --dry-run --Werror $(FORMATTED_SOURCES)

install: $(VENV)/.installed

$(VENV)/.requirements: requirements/dev.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet -r requirements/dev.txt
	touch $@

$(VENV)/.installed: $(VENV)/.requirements pyproject.toml setup.py $(NATIVE_SOURCES)
	@echo "Compiling the kernels"
	$(BIN)/pip install --quiet --no-build-isolation --editable '.[server,bench,dev]'
	touch $@
