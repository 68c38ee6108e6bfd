PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test bench bench-all gpu-check gpu-plan docs notebooks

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
	$(BIN)/python -m benchmarks.quality
	$(BIN)/python -m benchmarks.queries
	$(BIN)/python -m benchmarks.families
	$(BIN)/python -m benchmarks.algebra
	$(BIN)/python -m benchmarks.gradients
	$(BIN)/python -m benchmarks.scale

# Installs nothing: it runs in the environment that already has JAX for the device.
gpu-check:
	$(PYTHON) -m benchmarks.gpu_check

# JAX's CUDA plugin can compile with no card. It needs Python 3.12, and stays out of $(VENV).
.venv-gpu-plan/.ready: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --editable . \
		$(foreach name,jax jax-cuda13-pjrt jax-cuda13-plugin,$(name)==0.11.2)
	touch $@

gpu-plan: .venv-gpu-plan/.ready
	$(<D)/bin/python -m benchmarks.gpu_plan

docs: $(VENV)/.has-dev
	$(BIN)/mkdocs serve

notebooks: $(VENV)/.has-dev
	$(BIN)/jupyter execute --inplace notebooks/*.ipynb
