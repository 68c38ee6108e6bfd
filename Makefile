PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test bench bench-all gpu-check docs notebooks

# A stamp for each extra, so that each target installs only what it needs, and only once.
.PRECIOUS: $(VENV)/.has-%
$(VENV)/.has-%: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --no-compile --editable ".[$*]"
	touch $@

demo: $(VENV)/.has-demo
	$(BIN)/python examples/demo.py

test: $(VENV)/.has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/pyright --pythonpath $(BIN)/python
	$(BIN)/lint-imports
	$(BIN)/mkdocs build --strict --quiet
	PYTHONDONTWRITEBYTECODE= $(BIN)/pytest --quiet --numprocesses 2 --dist loadfile

bench: $(VENV)/.has-bench
	$(BIN)/python -m benchmarks.em

bench-all: bench
	$(BIN)/python -m benchmarks.algebra
	$(BIN)/python -m benchmarks.gradients
	$(BIN)/python -m benchmarks.scale

# Installs nothing: it runs in the environment that already has JAX for the device.
gpu-check:
	$(PYTHON) -m benchmarks.gpu_check

docs: $(VENV)/.has-dev
	$(BIN)/mkdocs serve

notebooks: $(VENV)/.has-dev
	$(BIN)/jupyter execute --inplace notebooks/*.ipynb
