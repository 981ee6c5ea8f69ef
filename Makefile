VENV ?= .venv
PYTHON ?= $(abspath $(VENV))/bin/python
JOBS ?= $(shell nproc)

export PATH := $(dir $(PYTHON)):$(PATH)
# Lets checkouts in different folders share one cache.
export CCACHE_BASEDIR := $(CURDIR)

.PHONY: library test-cpp

library: build/build.ninja
	cmake --build build -j $(JOBS) --target warploom warploom_binding

test-cpp: build/build.ninja
	cmake --build build -j $(JOBS) --target warploom_tests
	build/warploom_tests --gtest_brief=1

build/build.ninja:
	cmake -S . -B build -G Ninja -DWARPLOOM_BINDING=ON -DWARPLOOM_TESTS=ON -DPython_EXECUTABLE=$(PYTHON)
