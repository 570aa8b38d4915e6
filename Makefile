# Every target makes its own virtual environment first. None needs root, but tests of networks
# and containers skip without it.
PYTHON ?= python3
VENV ?= .venv
# The JAX to install, such as JAX=jax==0.10.2.
JAX ?= jax
INSTALL ?= $(BIN)/python -m pip install --quiet --no-compile
PYTEST_ARGS ?=
BENCH_ARGS ?=
TLS_TESTS := $(addprefix tests/,job/test_failures.py job/test_exits.py job/test_mismatches.py \
	job/test_networks.py job/test_outcomes.py recovery/test_blocks.py recovery/test_chaos.py \
	recovery/test_launched.py launch/test_launcher_lost_hosts.py)
SMOKE_JAX ?= 0.9.2 0.10.0
# Modules are compiled on first use, which is quick only if the result is kept.
unexport PYTHONDONTWRITEBYTECODE

BIN := $(VENV)/bin
PYTEST := $(BIN)/pytest
SOURCES := pyproject.toml CMakeLists.txt $(shell find plugin jax_plugins coordinator -type f \
	-not -path 'plugin/tests/*' -not -name '*.pyc' -not -name '*_pb2*')
NATIVE = $(shell find $(wildcard plugin jax_plugins examples tests benchmarks) -name '*.cc' -o -name '*.[ch]')
EXTRAS = $(BIN)/python -c "import tomllib; \
	extras = tomllib.load(open('pyproject.toml', 'rb'))['project']['optional-dependencies']; \
	print(*(r for e in '$(1)'.split() for r in extras[e] if 'jax-weft' not in r), sep='\n')"

.PHONY: demo env test test-slow test-install test-compose test-rdma test-slurm test-iree \
	test-libraries test-smoke test-tls test-sanitizers lint typecheck bench clean always

demo: $(VENV)/.weft
	$(BIN)/weft-run -n 2 examples/hello.py

env: $(VENV)/.weft $(VENV)/.test $(VENV)/.lint

test: $(VENV)/.weft $(VENV)/.test
	$(PYTEST) -n 2 --dist loadgroup \
		-m "not (slow or install or compose or rdma or slurm or iree or libraries)" $(PYTEST_ARGS)

test-slow: $(VENV)/.weft $(VENV)/.test
	$(PYTEST) -n 2 --dist loadgroup -m slow $(PYTEST_ARGS)

test-install test-compose test-rdma test-slurm: test-%: $(VENV)/.weft $(VENV)/.test
	$(PYTEST) -m $* $(PYTEST_ARGS)

test-iree: $(VENV)/.weft $(VENV)/.test $(VENV)/.iree
	$(PYTEST) -n 2 --dist loadgroup -m iree $(PYTEST_ARGS)

test-libraries: $(VENV)/.weft $(VENV)/.test $(VENV)/.libraries
	$(PYTEST) -m libraries $(PYTEST_ARGS)

# The JAX of SMOKE_JAX goes ahead of the environment's, so that nothing needs building again.
test-smoke: $(VENV)/.weft $(VENV)/.test
	for version in $(SMOKE_JAX); do \
		folder=$(abspath $(VENV))/jax-$$version; \
		$(INSTALL) --upgrade --no-deps --target $$folder jax==$$version jaxlib==$$version && \
		WEFT_TEST_JAX=$$version PYTHONPATH=$$folder $(PYTEST) -n 2 --dist loadgroup \
			tests/runtime/test_smoke.py $(PYTEST_ARGS) || exit; \
	done

# The tests of failures, of recovery and of several hosts, with WEFT_TLS=on in every job.
test-tls: $(VENV)/.weft $(VENV)/.test
	WEFT_TEST_TLS=1 $(PYTEST) -n 2 --dist loadgroup $(TLS_TESTS) $(PYTEST_ARGS)

test-sanitizers:
	plugin/tests/run.sh address
	plugin/tests/run.sh thread

lint: typecheck
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	@$(BIN)/clang-format --dry-run --Werror $(NATIVE)

# mypy reads the tree, so it needs the generated stubs there.
typecheck: $(VENV)/.weft $(VENV)/.lint
	cd $(VENV)/lib/python*/site-packages && \
		find jax_plugins/weft -name '*_pb2.pyi' -exec cp --parents {} "$(CURDIR)" ';' && \
		cp weft_coordinator/*_pb2.pyi weft_coordinator/*_grpc.py "$(CURDIR)/coordinator/weft_coordinator"
	$(BIN)/mypy
	$(BIN)/mypy --config-file examples/iree_device/pyproject.toml examples/iree_device/python

bench: $(VENV)/.weft $(VENV)/.test $(VENV)/.bench $(VENV)/.mpich $(VENV)/.impi-rt
	$(BIN)/python benchmarks/run.py $(BENCH_ARGS)

clean:
	rm -rf $(VENV) build

$(VENV)/.venv:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit( \
		"weft needs Python 3.11 or newer. Choose one with: make PYTHON=python3.13")'
	$(PYTHON) -m venv $(VENV)
	@touch $@

# These change when JAX does, and when the headers of verbs or OpenSSL come or go.
$(VENV)/.jax: STATE = $(JAX)
$(VENV)/.headers: STATE = $(shell for header in infiniband/verbs.h openssl/core.h; do \
	$(CXX) -E -include $$header -x c++ /dev/null >/dev/null 2>&1 && echo $$header; done)
$(VENV)/.jax $(VENV)/.headers: always | $(VENV)/.venv
	@state="$(STATE)"; echo "$$state" | cmp -s - $@ || echo "$$state" > $@

$(VENV)/.weft: $(SOURCES) $(VENV)/.jax $(VENV)/.headers
	@echo "Building weft into $(VENV). The first time takes a few minutes."
	$(INSTALL) "$(JAX)" .
	@touch $@

$(addprefix $(VENV)/.,test lint bench iree libraries): $(VENV)/.%: pyproject.toml $(VENV)/.jax | $(VENV)/.weft
	@$(call EXTRAS,$* $(if $(filter test,$*),examples)) > $@.txt
	$(INSTALL) "$(JAX)" -r $@.txt
	@touch $@

# Each has an mpiexec and a libmpi of its own, so they lie apart. Intel's is only for x86-64.
$(VENV)/.mpich $(VENV)/.impi-rt: $(VENV)/.%: | $(VENV)/.venv
	$(if $(filter impi-rt,$*),-)$(INSTALL) --no-deps --ignore-installed --prefix $(VENV)/$* $*
	@touch $@
