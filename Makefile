# Each target makes the virtual environment it needs. PYTHON must be 3.11 or later.
PYTHON ?= python3
VENV ?= .venv
RUN = $(VENV)/bin/python

.PHONY: demo test fuzz bench scaling lint gpu gpu-checks

demo: $(VENV)/installed
	$(RUN) examples/gate_score.py $(ARGS)

test: $(VENV)/installed-test
	$(RUN) -m pytest -n auto $(ARGS)

fuzz: $(VENV)/installed-test
	PYTHONPATH=tests $(RUN) -m random_programs $(ARGS)

bench: $(VENV)/installed
	$(RUN) -m benchmarks $(ARGS)

scaling: $(VENV)/installed
	$(RUN) -m benchmarks.scaling

# The three checks of GPU kernels that need no GPU. `make test` runs them too, but has no compiler for cubins.
gpu-checks: $(VENV)/installed-test $(VENV)/installed-cuda-compiler
	JAX_PLATFORMS=cpu $(RUN) -m pytest -n auto tests/gpu $(ARGS)

# For a machine with a GPU and perhaps no network, so it installs nothing: see docs/gpu.md.
gpu: build/packages
	PYTHONPATH=build/packages $(PYTHON) tests/gpu/on_hardware.py

# mypy cannot follow the mapping of folders to packages in pyproject.toml, so it gets the installed layout.
lint: $(VENV)/installed-lint build/packages
	$(RUN) -m ruff check .
	$(RUN) -m ruff format --check .
	$(RUN) -m mypy build/packages/jtile

.PHONY: build/packages
build/packages:
	rm -rf $@ && mkdir -p $@
	cp -Rp jtile $@ && cp -Rp primitives lowering $@/jtile

$(RUN):
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed: pyproject.toml | $(RUN)
	$(RUN) -m pip install --quiet --editable .
	touch $@

$(VENV)/installed-%: pyproject.toml | $(RUN)
	$(RUN) -m pip install --quiet --editable '.[$*]'
	touch $@
