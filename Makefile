VENV ?= .venv
PYTHON ?= $(abspath $(VENV))/bin/python
JOBS ?= $(shell env -u OMP_NUM_THREADS nproc)
# Finds the package without installing it, for a machine that got the build from elsewhere.
HOST_PYTHON ?= PYTHONPATH=$(CURDIR)/python:$(CURDIR)/compat$${PYTHONPATH:+:$$PYTHONPATH} \
               $(if $(wildcard $(PYTHON)),$(PYTHON),python3)

export PATH := $(dir $(PYTHON)):$(PATH)
# Lets checkouts in different folders share one cache.
export CCACHE_BASEDIR := $(CURDIR)

CPP = $(shell find include src tests tools examples -regex '.*\.\(h\|cpp\|cuh\|cu\)')
TIDY ?= $(filter %.cpp,$(CPP))

.PHONY: build library demo test test-cpp test-python test-gpu lint tidy format clean
.NOTPARALLEL:

build: $(VENV)/installed library

# The editable install only points at python/, where `library` puts the binding.
$(VENV)/installed: pyproject.toml compat/pyproject.toml
	test -x $(PYTHON) || python3 -m venv $(VENV)
	SKBUILD_WHEEL_CMAKE=false $(PYTHON) -m pip install --quiet --editable '.[dev]' --editable compat
	touch $@

library: build/build.ninja
	cmake --build build -j $(JOBS) --target warploom warploom_binding

build/build.ninja:
	cmake -S . -B build -G Ninja -DWARPLOOM_BINDING=ON -DWARPLOOM_TESTS=ON -DPython_EXECUTABLE=$(PYTHON)

demo: build
	$(PYTHON) examples/gpt2_demo.py

test: build lint tidy test-cpp test-python

# GPU kernels are compiled by PyTorch's NVRTC, as they are for its users, or else by the system's.
test-cpp: export WARPLOOM_NVRTC ?= \
  $(firstword $(wildcard $(abspath $(VENV))/lib/*/site-packages/nvidia/*/lib/libnvrtc.so.1[23]))
test-cpp: build/build.ninja
	cmake --build build -j $(JOBS) --target warploom_tests
	build/warploom_tests --gtest_brief=1

test-python:
	$(HOST_PYTHON) -m pytest -q $(PYTEST_FLAGS)

test-gpu:
	$(HOST_PYTHON) -c 'import torch, warploom; assert torch.cuda.is_available(), "no CUDA GPU"'
	$(HOST_PYTHON) -m pytest -q -m gpu $(PYTEST_FLAGS) \
	  $$($(HOST_PYTHON) -c 'import xdist; print("-n", min($(JOBS), 16))' 2>/dev/null)

lint:
	@echo clang-format; clang-format --dry-run --Werror $(CPP)
	ruff format --check --quiet
	ruff check --quiet
	mypy

# clang-tidy ships no omp.h, so it borrows the compiler's.
tidy: build/build.ninja
	@echo clang-tidy; printf '%s\n' $(TIDY) | xargs -P $(JOBS) -n 1 clang-tidy -p build --quiet \
	  --extra-arg=-idirafter$$($(CXX) -print-file-name=include)

format:
	@echo clang-format; clang-format -i $(CPP)
	ruff check --quiet --fix-only
	ruff format --quiet

clean:
	rm -rf build python/warploom/lib
