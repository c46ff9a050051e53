PYTHON ?= python3
VENV ?= .venv
RUN := $(VENV)/bin/python
# With Ray's libraries, PyTorch and the linters. `make demo` and `make test` need none of it.
FULL := $(VENV)/full/bin/python
PYTEST := -m pytest -n 3 --dist loadfile --no-loadscope-reorder
HOOKS := $(wildcard testbed/site/*.*)
# The oldest and the newest Python that Ray supports, as conda-forge builds them.
CONDA_PYTHONS := $(if $(shell command -v micromamba),3.10 3.14)
RAY_3.10 := 'ray[default]==2.52.*' # The oldest Python gets the oldest Ray.

.PHONY: demo test test-all test-long test-fast test-gpu environments
.PHONY: simulate simulate-weeks simulate-day simulate-mix differential lint bench bench-stages chaos soak

demo: $(VENV)/.demo
	@$(RUN) examples/demo.py $(ARGS)

test: $(VENV)/.ready
	TESTBED_RARE_GC=1 $(RUN) $(PYTEST) -m 'not long' $(ARGS)

test-all: test test-long

test-long: environments
	TESTBED_RARE_GC=1 $(FULL) $(PYTEST) -m long $(ARGS)

test-fast: $(VENV)/.ready
	$(RUN) -m pytest -n 2 -m 'not long' $(ARGS) \
		$(addprefix tests/,model policy protocol config system stages/test_simulated.py)

environments: $(VENV)/.ready $(VENV)/full/.ready $(CONDA_PYTHONS:%=$(VENV)/conda/%/.ready) \
	$(if $(CONDA_PYTHONS),$(VENV)/llama/.ready)

# With your own Python, which has to have PyTorch for your GPU. Nothing is installed.
test-gpu:
	PYTHONPATH=provider $(PYTHON) -m testbed.gpu_check $(ARGS)

simulate: $(VENV)/.ready
	@$(RUN) -m testbed.simulator $(ARGS)

simulate-weeks: $(VENV)/.ready
	@$(RUN) -m testbed.simulator.weeks $(ARGS)

simulate-day: $(VENV)/.ready
	@$(RUN) -m testbed.simulator.day $(ARGS)

simulate-mix: $(VENV)/.ready
	@$(RUN) -m testbed.simulator.mix $(ARGS)

lint: $(VENV)/full/.ready
	$(FULL) -m ruff check .
	$(FULL) -m ruff format --check .
	$(FULL) -m mypy
	$(VENV)/full/bin/lint-imports --no-cache

bench: $(VENV)/full/.ready
	@$(FULL) -m benchmarks $(ARGS)

bench-stages: $(VENV)/full/.ready $(VENV)/llama/.ready
	@$(FULL) -m benchmarks.stages $(ARGS)

differential: $(VENV)/.ready
	@$(RUN) -m testbed.differential $(ARGS)

chaos: $(VENV)/full/.ready
	@$(FULL) -m benchmarks.chaos $(ARGS)

soak: $(VENV)/full/.ready
	@$(FULL) -m benchmarks.soak $(ARGS)

$(RUN):
	$(PYTHON) -m venv $(VENV)

$(VENV)/.demo: pyproject.toml | $(RUN)
	$(RUN) -m pip install --quiet --editable .
	@touch $@

# What a user installs, and pytest. Ray is without its libraries, which slow each of its processes.
$(VENV)/.ready: pyproject.toml $(HOOKS) | $(RUN)
	$(RUN) -m pip install --quiet --editable '.[test]'
	cp $(HOOKS) $(@D)/lib/*/site-packages
	@touch $@ $(VENV)/.demo

$(VENV)/full/.ready: pyproject.toml $(HOOKS) | $(RUN)
	$(RUN) -m venv $(@D)
	$(FULL) -m pip install --quiet --editable '.[dev]'
	cp $(HOOKS) $(@D)/lib/*/site-packages
	@touch $@

$(VENV)/llama/.ready: | $(RUN)
	rm -rf $(@D)
	micromamba create --quiet --yes --prefix $(abspath $(@D)) --override-channels \
		--channel conda-forge 'llama.cpp=*=cpu*'
	@touch $@

$(VENV)/conda/%/.ready: pyproject.toml $(HOOKS) | $(RUN)
	rm -rf $(@D)
	micromamba create --quiet --yes --prefix $(abspath $(@D)) --override-channels \
		--channel conda-forge python=$* pip uv
	$(@D)/bin/python -m pip install --quiet --editable . $(RAY_$*)
	cp $(HOOKS) $(@D)/lib/python$*/site-packages
	@touch $@
