# make demo [SCAN=file]   run a detection backbone on a scan, or on a generated street
# make test               GoogleTest, the C++ example against the installed package, and pytest
# make quick              the Python tests that are not marked slow
# make docs               the generated reference and figure
# make lint               ruff, mypy, clang-format and clang-tidy
# make wheel              a wheel in dist/ for several PyTorch releases, which needs no compiler
# make test-jetson        cross-compile for aarch64 and sm_87, and run the core's CPU tests under qemu
# make test-stacks        the oldest and the newest Python, PyTorch and CUDA; needs micromamba

PYTHON ?= python3
VENV ?= .venv
export SPCONV_BUILD_DIR ?= build/extension
# pip leaves compiling to the first import, which needs little of what is installed. The result must be kept.
unexport PYTHONDONTWRITEBYTECODE

EXAMPLE := $(abspath $(SPCONV_BUILD_DIR))/example
BIN := $(abspath $(VENV))/bin
PIP := $(BIN)/python -m pip install --quiet --no-compile
JOBS := $(or $(MAX_JOBS),$(shell env -u OMP_NUM_THREADS nproc))
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses $(shell echo $$(($(JOBS) < 8 ? $(JOBS) : 8))) --dist worksteal

# The PyTorch that is tested on GPUs, or the last that PyPI has for a CUDA 12 toolkit.
NVCC := $(if $(CUDA_HOME),$(CUDA_HOME)/bin/nvcc,$(or $(shell command -v nvcc),/usr/local/cuda/bin/nvcc))
TORCH ?= $(if $(findstring release 12,$(shell $(NVCC) --version 2>&1)),torch==2.10.*,torch==2.11.*)
WHEEL_TORCH ?= 2.11.0 2.16.0

.PHONY: demo test quick docs lint lint-python lint-native build wheel test-jetson test-stacks test-older-stacks clean

demo: build
	$(BIN)/python -m spconv demo $(SCAN)

test: build
	$(BIN)/cmake -S . -B $(SPCONV_BUILD_DIR) -DSPCONV_TESTS=ON
	$(BIN)/cmake --build $(SPCONV_BUILD_DIR) --target spconv_tests --parallel $(JOBS)
	GTEST_BRIEF=1 $(BIN)/ctest --test-dir $(SPCONV_BUILD_DIR) --verbose --no-tests=error
	rm -rf $(EXAMPLE)
	$(BIN)/cmake --install $(SPCONV_BUILD_DIR) --prefix $(EXAMPLE)/prefix
	PATH=$(dir $(NVCC)):$$PATH $(BIN)/cmake -S examples/cpp -B $(EXAMPLE) -DCMAKE_PREFIX_PATH=$(EXAMPLE)/prefix
	$(BIN)/cmake --build $(EXAMPLE)
	SPCONV_EXAMPLE=$(EXAMPLE)/run_network $(PYTEST)

quick: build
	$(PYTEST) -m "not slow"

docs: build
	$(BIN)/python docs/reference.py
	$(BIN)/python docs/figure.py

lint: lint-python lint-native

lint-python: $(VENV)/.requirements
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

# clang-tidy cannot parse current CUDA headers, so it reads the core as a build without CUDA compiles it.
lint-native:
	find include src cuda examples tests -regex '.*\.\(h\|cpp\|cu\|cuh\)' | xargs clang-format --dry-run --Werror
	ls src/*.cpp src/network/*.cpp src/portable/*.cpp | xargs -P $(JOBS) -I FILE clang-tidy --quiet FILE -- -std=c++17 -Iinclude -Isrc

# Compiling comes first, since pip would hide its progress.
build: $(VENV)/.requirements
	$(BIN)/python setup.py --quiet build_ext --inplace
	$(PIP) --no-build-isolation --no-deps --editable . $(addprefix --editable ,$(wildcard compat/*))

$(VENV)/.requirements: requirements-dev.txt
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	@echo "Installing $(TORCH) and the tools into $(VENV)"
	$(PIP) '$(TORCH)' --requirement requirements-dev.txt
	touch $@

wheel: $(VENV)/.requirements
	PATH=$(BIN):$$PATH MAX_JOBS=$(JOBS) bash .ci/wheel $(WHEEL_TORCH)

test-jetson: $(VENV)/.requirements
	PATH=$(BIN):$$PATH MAX_JOBS=$(JOBS) bash .ci/jetson

test-stacks: test-older-stacks
	bash .ci/stack newest

test-older-stacks:
	bash .ci/stack oldest
	bash .ci/stack newer-toolkit

clean:
	rm -rf build dist python/*.egg-info python/spconv/_C.*.so python/spconv/_built_for.txt
