# Each target makes the virtual environment it needs. PYTHON must be 3.11 or later.
PYTHON ?= python3
VENV ?= .venv
RUN = $(VENV)/bin/python

.PHONY: demo test fuzz bench lint

demo: $(VENV)/installed
	$(RUN) examples/gate_score.py $(ARGS)

test: $(VENV)/installed-test
	$(RUN) -m pytest -n auto $(ARGS)

fuzz: $(VENV)/installed-test
	PYTHONPATH=tests $(RUN) -m random_programs $(ARGS)

bench: $(VENV)/installed
	$(RUN) -m benchmarks $(ARGS)

# mypy cannot follow the mapping of folders to packages in pyproject.toml, so it gets the installed layout.
lint: $(VENV)/installed-lint
	$(RUN) -m ruff check .
	$(RUN) -m ruff format --check .
	rm -rf build/typed && mkdir -p build/typed
	cp -Rp jtile build/typed && cp -Rp primitives lowering build/typed/jtile
	$(RUN) -m mypy build/typed/jtile

$(RUN):
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed: pyproject.toml | $(RUN)
	$(RUN) -m pip install --quiet --editable .
	touch $@

$(VENV)/installed-%: pyproject.toml | $(RUN)
	$(RUN) -m pip install --quiet --editable '.[$*]'
	touch $@
