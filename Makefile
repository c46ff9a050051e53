PYTHON ?= python3
VENV ?= .venv
RUN := $(VENV)/bin/python

.PHONY: demo test lint bench bench-stages chaos

demo: $(VENV)/.demo
	@$(RUN) examples/demo.py $(ARGS)

test: $(VENV)/.dev
	$(RUN) -m pytest -n 3 --dist loadfile --no-loadscope-reorder $(ARGS)

lint: $(VENV)/.dev
	$(RUN) -m ruff check .
	$(RUN) -m ruff format --check .
	$(RUN) -m mypy

bench: $(VENV)/.dev
	@$(RUN) -m benchmarks $(ARGS)

bench-stages: $(VENV)/.dev
	@$(RUN) -m benchmarks.stages

chaos: $(VENV)/.dev
	@$(RUN) -m benchmarks.chaos $(ARGS)

$(RUN):
	$(PYTHON) -m venv $(VENV)

$(VENV)/.demo: pyproject.toml | $(RUN)
	$(RUN) -m pip install --quiet --editable .
	@touch $@

$(VENV)/.dev: pyproject.toml | $(RUN)
	$(RUN) -m pip install --quiet --editable '.[dev]'
	@touch $@ $(VENV)/.demo
