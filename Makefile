# Every target sets up what it needs, in .venv. Choose the interpreter with `make PYTHON=python3.12`.
PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check

.PHONY: demo test test-slow test-frameworks test-torchrec test-floors test-wheel lint docs benchmark

demo: .venv/installed
	$(BIN)/embedrock demo

test: .venv/installed-test
	$(BIN)/pytest --numprocesses 2 --dist loadfile

test-slow: .venv/installed-test
	$(BIN)/pytest --numprocesses 2 --dist worksteal -m slow

test-frameworks: .venv/installed-test .venv/installed-tensorflow .venv/installed-keras .venv/installed-jax
	$(INSTALL) optax
	KERAS_BACKEND=tensorflow $(BIN)/pytest --numprocesses 2 --dist loadfile tests/frameworks tests/project \
		tests/tpu_config tests/checkpoint/test_from_tensorflow.py
	KERAS_BACKEND=jax $(BIN)/pytest --numprocesses 2 --dist loadfile tests/frameworks -k keras
	KERAS_BACKEND=torch $(BIN)/pytest --numprocesses 2 --dist loadfile tests/frameworks -k keras

test-torchrec: .venv/installed-torchrec
	$(BIN)/pytest tests/torch_module/test_torchrec.py tests/torch_module/test_module.py -k torchrec

# The tests, on the oldest version that pyproject.toml allows of each dependency. Its torch is a download of 4 GB.
test-floors: .venv/installed
	$(INSTALL) uv
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python .venv/floors
	grep --only-matching --max-count 1 'torch>=[0-9.]*' pyproject.toml > .venv/floors/torch.txt
	$(BIN)/uv pip install --quiet --python .venv/floors --resolution lowest-direct --override .venv/floors/torch.txt \
		--editable '.[cuda,test]'
	.venv/floors/bin/pytest --numprocesses 2 --dist loadfile

# The tutorial, from a wheel that is installed in a new environment outside the checkout.
test-wheel: .venv/installed
	folder=$$(mktemp -d) && trap 'rm -rf "$$folder"' EXIT && \
	$(BIN)/python -m pip wheel --quiet --disable-pip-version-check --no-deps --wheel-dir "$$folder" . && \
	$(PYTHON) -m venv "$$folder/venv" && \
	"$$folder/venv/bin/pip" install --quiet --disable-pip-version-check "$$(echo "$$folder"/*.whl)[serve]" && \
	env -u PYTHONPATH "$$folder/venv/bin/python" docs/tools/run_tutorial.py "$$folder/run"

docs: .venv/installed-docs
	$(BIN)/mkdocs build --strict

lint: .venv/installed-test .venv/installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/pytest --quiet tests/project/test_private_names.py

benchmark: .venv/installed-torchrec
	$(BIN)/python benchmarks/steps.py

.venv/installed: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Embedrock needs Python 3.11 or newer: make PYTHON=...")'
	$(PYTHON) -m venv .venv
	$(INSTALL) --editable .
	@touch $@

# The requirements of FBGEMM and TorchRec would replace torch.
.venv/installed-torchrec: .venv/installed-test
	$(INSTALL) --no-deps fbgemm-gpu-cpu==1.8.0 torchrec==1.9.2
	$(INSTALL) pyre-extensions tensordict
	@touch $@

.venv/installed-%: .venv/installed
	$(INSTALL) --editable '.[$*]'
	@touch $@
