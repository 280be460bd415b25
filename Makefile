PYTHON ?= python3
VENV ?= .venv

# The tests start hundreds of processes.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: bench demo lint simulate soak test

demo: $(VENV)/.example
	$(VENV)/bin/python -m example_project

test: $(VENV)/.dev $(if $(THOROUGH),$(VENV)/.addons .tools/pyright)
	$(VENV)/bin/python -m pytest --numprocesses 3 --dist worksteal $(ARGS)

lint: $(VENV)/.dev
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

simulate: $(VENV)/.dev
	@$(VENV)/bin/python -m simulator $(ARGS)

soak: $(VENV)/.dev
	$(VENV)/bin/python -m benchmarks.soak $(ARGS)

# The peers get an environment of their own.
bench:
	$(MAKE) VENV=.tools/bench-venv .tools/bench-venv/.bench
	.tools/bench-venv/bin/python -m benchmarks $(ARGS)

$(VENV)/.bench: $(VENV)/.dev
	$(VENV)/bin/python -m pip install --quiet 'pip>=25.1'
	$(VENV)/bin/python -m pip install --quiet --group bench
	touch $@

# Celery's stubs go in a folder of their own, since the source is checked without them.
$(VENV)/.addons: $(VENV)/.dev
	$(VENV)/bin/python -m pip install --quiet 'pip>=25.1'
	$(VENV)/bin/python -m pip install --quiet --group addons
	$(VENV)/bin/python -m pip install --quiet --upgrade --no-deps --target .tools/celery-types celery-types
	touch $@

.tools/pyright:
	micromamba create --yes --quiet --prefix $(CURDIR)/$@ --channel conda-forge pyright "nodejs>=20"

$(VENV)/bin/pip:
	$(PYTHON) -m venv $(VENV)

# A stamp for each extra that has been installed.
$(VENV)/.%: pyproject.toml | $(VENV)/bin/pip
	$(VENV)/bin/python -m pip install --quiet --editable '.[$*]'
	touch $@
