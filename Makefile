# Each target sets up what it needs in $(VENV). Stamp files there record what is done.
PYTHON ?= python3
VENV ?= .venv

BIN := $(VENV)/bin
PY := $(BIN)/python
PIP := $(PY) -m pip install --quiet --disable-pip-version-check
# Tests start many interpreters, and without bytecode each would compile all that it imports.
# Slow tests come in runs, so a worker that is done takes over from the other.
PYTEST := PYTHONDONTWRITEBYTECODE= $(PY) -m pytest -n 2 --dist worksteal $(PYTEST_ARGS)

CORE_DEPS := $(VENV)/.core-deps
TEST_DEPS := $(VENV)/.test-deps
BUILT := $(VENV)/.built
OPENCL := $(VENV)/.opencl

NATIVE := $(shell find $(wildcard csrc opreg examples tests benchmarks) -name build -prune -o \
	-type f \( -name '*.[ch]' -o -name '*.cc' -o -name '*.[ch]pp' -o -name '*.cu' \) -print)

# Installs a list from pyproject.toml, named by a Python expression on its table `p`. Asking pip
# for the project's extras instead would compile the extension once more.
install = $(PY) -c 'import tomllib; p = tomllib.load(open("pyproject.toml", "rb")); \
	print(*$(1), sep="\n")' > $@.txt && $(PIP) -r $@.txt

.PHONY: test-install test-versions test-newer-torch sanitize
.PHONY: demo build test test-core test-gpu test-models lint bench fuzz
.NOTPARALLEL:

demo: build
	$(PY) examples/tour.py

build: $(BUILT)

test: $(TEST_DEPS) $(OPENCL) build
	$(PYTEST) -m "not gpu and not models"

test-core: $(TEST_DEPS) build
	$(PYTEST) -m "not peer and not gpu and not slow"

# GPU machines come with their own Python, and often no network, so this installs nothing:
# $(PYTHON) needs the build's and the core's dependencies, pytest, CuPy, PyTorch, Triton, Numba and
# transformers. No GPU is a failure.
test-gpu:
	$(PYTHON) setup.py --quiet build_ext --inplace
	$(PYTHON) -c 'import opreg; opreg.get_backend("cuda")'
	$(PYTHON) -m pytest $(PYTEST_ARGS) -m gpu tests/backends/test_cuda*.py \
		$$(grep -rl --include='test_*.py' --exclude='test_cuda*' 'mark\.gpu' tests)

# These four work on copies, in environments of their own.
test-install:
	PYTHON=$(PYTHON) .ci/install

test-versions:
	PYTHON=$(PYTHON) .ci/versions

test-newer-torch:
	PYTHON=$(PYTHON) .ci/newer-torch $(PYTEST_ARGS)

sanitize: $(TEST_DEPS)
	.ci/sanitize $(PY)

# Downloads pretrained models. It prints the error of each imported graph, and runs SmolLM2 on
# the kernels of examples/llm_kernels.
test-models: $(TEST_DEPS) build
	$(PY) -m pytest $(PYTEST_ARGS) -s -m models

# mypy reads the types of the frameworks that the bridges import, so this needs them too.
lint: $(TEST_DEPS)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(PY) .ci/cycles.py
	$(BIN)/clang-format --dry-run -Werror $(NATIVE)
	CPPFLAGS="-Wall -Wextra -Werror" $(PY) setup.py --quiet build_ext --force \
		--build-lib build/lint --build-temp build/lint

# Bytecode is written first, as an install would: the peers have theirs, and import time is
# measured. One missed target does not hide the figures of the others.
bench: $(TEST_DEPS) build
	@$(PY) -m compileall -q opreg
	@status=0; for file in benchmarks/bench_*.py; do \
		echo "== $$file"; $(PY) $$file || status=1; \
	done; exit $$status

# Every module of tests/fuzz that can run as a program does so, at its own default length.
fuzz: $(TEST_DEPS) build
	@status=0; for file in $$(grep -l __main__ tests/fuzz/*.py); do \
		echo "== $$file"; $(PY) -m tests.fuzz.$$(basename $$file .py) || status=1; \
	done; exit $$status

$(PY):
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or \
		sys.exit("opreg needs Python 3.11 or newer: name one, as in make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)

$(CORE_DEPS): pyproject.toml | $(PY)
	@echo "Installing the core's dependencies into $(VENV)"
	@$(call install,p["build-system"]["requires"] + p["project"]["dependencies"])
	@touch $@

# PyTorch goes first and alone, so that no other package can pull in a different build of it.
$(TEST_DEPS): $(CORE_DEPS)
	@echo "Installing the tests' dependencies into $(VENV)"
	@$(PIP) torch==2.13.0
	@$(call install,p["project"]["optional-dependencies"]["test"])
	@touch $@

# The wheel of PoCL cannot compile for a CPU that is newer than its LLVM, such as AMD's Zen 5.
# There the tests use conda-forge's build.
$(OPENCL): $(TEST_DEPS)
	@if $(PY) -c 'import pyopencl as cl; \
		cl.Program(cl.create_some_context(False), "kernel void f() {}").build()' 2>/dev/null \
		|| micromamba create --quiet --yes -p $(abspath $(VENV))/pocl -c conda-forge pocl-cpu; \
	then touch $@; else echo "No OpenCL works here, so its tests will fail: install a newer PoCL"; fi

# An editable install compiles the extension in place. A stamp that outlived it does not count.
ifeq ($(wildcard opreg/_C.*.so),)
.PHONY: $(BUILT)
endif
$(BUILT): $(CORE_DEPS) setup.py $(filter csrc/% opreg/include/%,$(NATIVE))
	@echo "Building the extension"
	@$(PIP) --no-deps --no-build-isolation --editable .
	@touch $@
