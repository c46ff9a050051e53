PYTHON ?= python3
VENV ?= .venv
RUN := $(VENV)/bin/python
# The oldest and the newest Python that Ray supports, as conda-forge builds them.
CONDA_PYTHONS := $(if $(shell command -v micromamba),3.10 3.14)
RAY_3.10 := 'ray[default]==2.52.*' # The oldest Python gets the oldest Ray.

.PHONY: demo environments test test-fast test-gpu simulate lint bench bench-stages chaos soak

demo: $(VENV)/.demo
	@$(RUN) examples/demo.py $(ARGS)

environments: $(VENV)/.dev $(VENV)/plain/.ready $(CONDA_PYTHONS:%=$(VENV)/conda/%/.ready) \
	$(if $(CONDA_PYTHONS),$(VENV)/llama/.ready)

test: environments
	for each in $$(find $(VENV) -maxdepth 5 -name site-packages); do cp testbed/site/*.* $$each; done
	TESTBED_RARE_GC=1 $(RUN) -m pytest -n 3 --dist loadfile --no-loadscope-reorder $(ARGS)

test-fast: $(VENV)/.dev
	$(RUN) -m pytest -n 2 $(addprefix tests/,model policy protocol config system stages/test_simulated.py) $(ARGS)

# With your own Python, which has to have PyTorch for your GPU. Nothing is installed.
test-gpu:
	PYTHONPATH=provider $(PYTHON) -m testbed.gpu_check $(ARGS)

simulate: $(VENV)/.dev
	@$(RUN) -m testbed.simulator $(ARGS)

lint: $(VENV)/.dev
	$(RUN) -m ruff check .
	$(RUN) -m ruff format --check .
	$(RUN) -m mypy
	$(VENV)/bin/lint-imports --no-cache

bench: $(VENV)/.dev
	@$(RUN) -m benchmarks $(ARGS)

bench-stages: $(VENV)/.dev $(VENV)/llama/.ready
	@$(RUN) -m benchmarks.stages $(ARGS)

chaos: $(VENV)/.dev
	@$(RUN) -m benchmarks.chaos $(ARGS)

soak: $(VENV)/.dev
	@$(RUN) -m benchmarks.soak $(ARGS)

$(RUN):
	$(PYTHON) -m venv $(VENV)

$(VENV)/.demo: pyproject.toml | $(RUN)
	$(RUN) -m pip install --quiet --editable .
	@touch $@

$(VENV)/.dev: pyproject.toml | $(RUN)
	$(RUN) -m pip install --quiet --editable '.[dev]'
	@touch $@ $(VENV)/.demo

# What a user installs: Ray without its libraries.
$(VENV)/plain/.ready: pyproject.toml | $(RUN)
	$(RUN) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --editable '.[gce]'
	@touch $@

$(VENV)/llama/.ready: | $(RUN)
	rm -rf $(@D)
	micromamba create --quiet --yes --prefix $(abspath $(@D)) --override-channels \
		--channel conda-forge 'llama.cpp=*=cpu*'
	@touch $@

$(VENV)/conda/%/.ready: pyproject.toml | $(RUN)
	rm -rf $(@D)
	micromamba create --quiet --yes --prefix $(abspath $(@D)) --override-channels \
		--channel conda-forge python=$* pip uv
	$(@D)/bin/python -m pip install --quiet --editable . $(RAY_$*)
	@touch $@
