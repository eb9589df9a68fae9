#!/bin/sh
# Runs a command under one of compute-sanitizer's tools: compute_sanitizer.sh memcheck pytest ...
set -eu
tool=$1
shift

# XLA's usual allocator cuts buffers out of large blocks, inside which a stray access would go unseen.
export XLA_PYTHON_CLIENT_ALLOCATOR=platform
# initcheck has to see every kernel's writes. The other tools need only look at ours.
kernels="--kernel-name kns=jax_rope"
[ "$tool" != initcheck ] || kernels=

# XLA probes the driver with calls that may fail, so API errors are not reported.
exec compute-sanitizer --tool "$tool" --error-exitcode 1 --target-processes all --report-api-errors no $kernels "$@"
