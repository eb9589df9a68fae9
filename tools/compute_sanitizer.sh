#!/bin/sh
# Runs tests under one of compute-sanitizer's tools: compute_sanitizer.sh memcheck [pytest's arguments]
set -eu
tool=$1
shift
pytest=${PYTEST:-pytest}
jobs=${JOBS:-$(nproc)}

# XLA's usual allocator cuts buffers out of large blocks, inside which a stray access would go unseen.
export XLA_PYTHON_CLIENT_ALLOCATOR=platform
# XLA's autotuner reads memory that it never wrote.
export XLA_FLAGS="${XLA_FLAGS:-} --xla_gpu_autotune_level=0"
kernels="--kernel-name kns=jax_rope"
left_out='^$'
if [ "$tool" = initcheck ]; then
  # It has to see every write, and misses some inside CUDA graphs. XLA's scatters read past their indices.
  export XLA_FLAGS="$XLA_FLAGS --xla_gpu_enable_command_buffer="
  kernels="--kernel-name-exclude kns=input_scatter_fusion"
  left_out=inside_a_cuda_graph
fi

# One sanitizer crashes under pytest-xdist's many processes, so each share of the tests gets its own.
shares=$(mktemp -d)
trap 'rm -r "$shares"' EXIT
JAX_PLATFORMS=cpu $pytest --collect-only -q "$@" >"$shares/all"
grep :: "$shares/all" | grep -v "$left_out" | split -e -n "r/$jobs" - "$shares/share."

# XLA probes the driver with calls that may fail, so API errors are not reported.
ls "$shares"/share.* | xargs -P "$jobs" -I {} compute-sanitizer --tool "$tool" --error-exitcode 1 \
  --target-processes application-only --report-api-errors no $kernels $pytest -q @{}
