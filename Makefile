# Every target makes its own virtual environment first. None needs root, but tests of networks,
# containers and RDMA skip without it.
PYTHON ?= python3
VENV ?= .venv
# Extra requirements, such as JAX="jax==0.10.2".
JAX ?= jax
PYTEST_ARGS ?=

BIN := $(VENV)/bin
PYTEST := $(BIN)/pytest $(PYTEST_ARGS)
SOURCES := pyproject.toml CMakeLists.txt \
	$(shell find plugin jax_plugins coordinator -type f -not -path 'plugin/tests/*' -not -name '*.pyc')
NATIVE := $(shell find plugin examples tests benchmarks -name '*.cc' -o -name '*.c' -o -name '*.h')
EXTRAS = $(BIN)/python -c "import tomllib; \
	extras = tomllib.load(open('pyproject.toml', 'rb'))['project']['optional-dependencies']; \
	print(*(r for e in '$(1)'.split() for r in extras[e] if 'jax-weft' not in r), sep='\n')"

.PHONY: demo test test-install test-compose test-rdma test-sanitizers lint bench clean

demo: $(VENV)/.weft
	$(BIN)/weft-run -n 2 examples/hello.py

test: $(VENV)/.weft $(VENV)/.test
	$(PYTEST) -n 2 --dist loadgroup -m "not install and not compose and not rdma"

test-install test-compose test-rdma: test-%: $(VENV)/.weft $(VENV)/.test
	$(PYTEST) -m $*

test-sanitizers:
	plugin/tests/run.sh address
	plugin/tests/run.sh thread

lint: $(VENV)/.weft $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(NATIVE)

bench: $(VENV)/.weft $(VENV)/.bench
	$(BIN)/python benchmarks/run.py

clean:
	rm -rf $(VENV) build

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.weft: $(SOURCES) | $(BIN)/python
	$(BIN)/python -m pip install --quiet "$(JAX)" .
	touch $@

$(VENV)/.test $(VENV)/.lint $(VENV)/.bench: $(VENV)/.%: pyproject.toml | $(VENV)/.weft
	$(call EXTRAS,$* $(if $(filter test,$*),examples)) > $@.txt
	$(BIN)/python -m pip install --quiet "$(JAX)" -r $@.txt
	touch $@
