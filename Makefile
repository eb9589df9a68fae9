# Each target sets up what it needs. ARGS reaches pytest or the benchmarks.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := -m pip install --quiet --disable-pip-version-check
IN_PARALLEL := -n auto --maxprocesses 8
SANITIZE := PYTEST=$(BIN)/pytest tools/compute_sanitizer.sh
NATIVE_SOURCES := $(shell find lib -type f)
OLDEST_JAX := 0.10.2
OLDEST_ARGS ?= $(ARGS)

# The development install builds CUDA code for this machine's GPUs, or else for Ampere. `make wheel` builds for all.
GPUS := $(shell nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null | tr -d . | grep -Ex '[0-9]+' | sort -u | paste -sd ';' -)
BUILD_ENV := CUDAARCHS='$(or $(CUDAARCHS),$(GPUS),80)'
# With a driver below 580: `tools/with_cuda12.sh make JAX_CUDA=cuda12`.
JAX_CUDA ?= cuda13
PACKAGE := '.$(if $(GPUS),[$(JAX_CUDA)])'

.PHONY: demo test lint docs bench wheel test-jax-versions test-asan test-compute-sanitizer
.PRECIOUS: $(VENV)/%.extra

demo: $(VENV)/package
	$(BIN)/python examples/demo.py

test: $(VENV)/test.extra
	$(TEST_ENV) $(BIN)/pytest $(IN_PARALLEL) $(ARGS)

lint: $(VENV)/lint.extra
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	@$(BIN)/clang-format --dry-run --Werror $(NATIVE_SOURCES)
	$(BIN)/mypy

docs: $(VENV)/docs.extra
	$(BIN)/mkdocs build --strict

bench: $(VENV)/docs.extra $(VENV)/examples.extra
	$(BIN)/python -m benchmarks $(ARGS)
	$(BIN)/python -m benchmarks.report

# With CUDA 12, so that one wheel serves both major versions.
wheel: $(BIN)/python
	rm -f dist/*.whl
	tools/with_cuda12.sh $(BIN)/python -m pip wheel --disable-pip-version-check --no-deps --wheel-dir dist .

test-jax-versions:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 12) and "The newest JAX needs Python 3.12: set PYTHON.")'
	$(MAKE) wheel VENV=.venv-versions
	.venv-versions/bin/python $(INSTALL) "$$(echo dist/*.whl)[test]" jax==$(OLDEST_JAX)
	.venv-versions/bin/python $(INSTALL) --force-reinstall --no-deps dist/*.whl
	.venv-versions/bin/python -P -m jax_rope
	.venv-versions/bin/pytest $(IN_PARALLEL) $(OLDEST_ARGS)
	.venv-versions/bin/python $(INSTALL) --upgrade jax jaxlib flax optax equinox
	.venv-versions/bin/python -P -m jax_rope
	.venv-versions/bin/pytest $(IN_PARALLEL) $(ARGS)

# Python is not built with ASan, so the runtime is preloaded, with libstdc++ for exceptions to pass through it.
test-asan:
	$(MAKE) test VENV=.venv-asan PACKAGE=. BUILD_ENV='JAX_ROPE_CPU_ONLY=1 SKBUILD_CMAKE_DEFINE=JAX_ROPE_SANITIZE=ON' \
	  TEST_ENV="ASAN_OPTIONS=detect_leaks=0 LD_PRELOAD='$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)'"

test-compute-sanitizer: $(VENV)/test.extra
	$(SANITIZE) memcheck $(ARGS)
	$(SANITIZE) initcheck $(ARGS)
	$(SANITIZE) initcheck-copies tests/kernels/test_kernel_paths.py
	$(SANITIZE) racecheck $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/package: pyproject.toml CMakeLists.txt $(NATIVE_SOURCES) | $(BIN)/python
	$(BUILD_ENV) $(BIN)/python $(INSTALL) --editable $(PACKAGE)
	touch $@

# By name, which pip finds installed. By path, it would compile the package again.
$(VENV)/%.extra: $(VENV)/package
	$(BIN)/python $(INSTALL) 'jax_rope[$*]'
	touch $@
