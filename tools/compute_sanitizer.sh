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
# initcheck has to see every kernel's writes. XLA's scatters write in place, and read past their indices.
[ "$tool" != initcheck ] || kernels="--kernel-name-exclude kns=input_scatter_fusion"

# One sanitizer crashes under pytest-xdist's many processes, so each share of the tests gets its own.
shares=$(mktemp -d)
trap 'rm -r "$shares"' EXIT
JAX_PLATFORMS=cpu $pytest --collect-only -q "$@" >"$shares/all"
grep :: "$shares/all" | split -e -n "r/$jobs" - "$shares/share."

# XLA probes the driver with calls that may fail, so API errors are not reported.
ls "$shares"/share.* | xargs -P "$jobs" -I {} compute-sanitizer --tool "$tool" --error-exitcode 1 \
  --target-processes application-only --report-api-errors no $kernels $pytest -q @{}
