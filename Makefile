# Every target sets up what it needs, in .venv. Choose the interpreter with `make PYTHON=python3.12`.
PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check

.PHONY: demo test test-slow test-tensorflow lint benchmark

demo: .venv/installed
	$(BIN)/embedrock demo

test: .venv/installed-test
	$(BIN)/pytest --numprocesses 2 --dist loadfile

test-slow: .venv/installed-test
	$(BIN)/pytest --numprocesses 2 --dist worksteal -m slow

test-tensorflow: .venv/installed-test .venv/installed-tensorflow
	$(BIN)/pytest tests/tpu_config tests/checkpoint/test_from_tensorflow.py tests/project/test_docstrings.py

lint: .venv/installed-test .venv/installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/pytest --quiet tests/project/test_private_names.py

# FBGEMM's own requirements would replace torch.
benchmark: .venv/installed-test
	$(INSTALL) --no-deps fbgemm-gpu-cpu==1.8.0
	$(BIN)/python benchmarks/steps.py

.venv/installed: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Embedrock needs Python 3.11 or newer: make PYTHON=...")'
	$(PYTHON) -m venv .venv
	$(INSTALL) --editable .
	@touch $@

.venv/installed-%: .venv/installed
	$(INSTALL) --editable '.[$*]'
	@touch $@
