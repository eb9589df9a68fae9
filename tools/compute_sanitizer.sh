#!/bin/sh
# Runs tests under compute-sanitizer: compute_sanitizer.sh CHECK [pytest's arguments]. Logs go to build/sanitizer/CHECK.
# With tests/kernels as the argument, it runs the kernels' own tests alone. JOBS sets the number of processes.
#
# After changing this script or JAX's version, plant an overrun of a few bytes in a kernel: with the wrong allocator,
# memcheck misses it.
#
# A clean racecheck proves little. Warps that wait at different named barriers can race, as when q is normed over all
# heads and k by head. Version 2025.3 misses that, and 2026.1 finds it in the forward kernel alone. So run
# tests/kernels/test_random.py too.
set -eu
check=${1:-}
pytest=${PYTEST:-pytest}
jobs=$(nproc)
ours="--kernel-name kns=jax_rope"
# initcheck must see XLA's writes too. Its scatters write in place, and their spare threads read past the indices.
writers="--kernel-name-exclude kns=input_scatter_fusion"
# Calls from several threads deadlock a sanitizer on the host, with XLA's kernels alone too.
selection="not threads"
# initcheck does not see the fused projection's bulk stores. racecheck is too slow for all but its tests of ragged tiles.
names=""
# AVOID_CUBLAS makes the tests ask XLA for Triton's matmuls. In these tests it picks cuBLAS's for itself.
needs_cublas="(stacked_transforms and projection)"

case $check in
  # Stream order is XLA's to keep. Tracking it reports XLA's own copies, and kills a scan with XLA's kernels alone.
  memcheck) options="--tool memcheck $ours --track-stream-ordered-races no" ;;
  # The host replays every access, by default with a worker on every core for each share.
  racecheck) options="--tool racecheck $ours --racecheck-num-workers 2" selection="$selection and not huge"
    names="(not hopper or ragged) and not $needs_cublas"
    # A share grows to about 10 GB of host memory, and some to 17.
    jobs=$(free -g | awk -v cores="$jobs" '/^Mem:/ { fit = int($2 / 16) + 1; print fit < cores ? fit : cores }')
    # 2026.1 comes with CUDA 13.2, and as conda-forge's cuda-sanitizer-api.
    year=$(compute-sanitizer --version | sed -n 's/^Version \([0-9]*\).*/\1/p')
    if [ "${year:-0}" -lt 2026 ]; then
      echo "racecheck needs compute-sanitizer 2026.1 or later: put CUDA 13.2's on PATH." >&2 && exit 2
    fi
    # On Hopper, some of cuBLAS's kernels crash it even when they run alone.
    export AVOID_CUBLAS=1 ;;
  # A copy of a `__device__` variable counts as uninitialised, and XLA starts its loops with one. So none is followed.
  initcheck) options="--tool initcheck $writers --check-api-memory-access no"
    # It misses cuBLAS's 16-bit stores on Hopper too.
    export AVOID_CUBLAS=1
    names="not hopper and not $needs_cublas" ;;
  # For tests without loops: following copies also finds results that a kernel left unwritten.
  initcheck-copies) options="--tool initcheck $writers" selection="$selection and not model_sized" ;;
  *) echo "The first argument must be memcheck, racecheck, initcheck or initcheck-copies." >&2 && exit 2 ;;
esac
shift
jobs=${JOBS:-$jobs}

# XLA's other allocators, "platform" too, take blocks of 2 MiB or more, inside which a stray access would go unseen.
export XLA_PYTHON_CLIENT_ALLOCATOR=cuda_async
# XLA's autotuner reads memory that it never wrote.
export XLA_FLAGS="${XLA_FLAGS:-} --xla_gpu_autotune_level=0"

# Under a sanitizer the profiler cannot run, and a child process that loads CUDA hangs.
ignored="--ignore tests/repository/test_benchmarks.py --ignore tests/stored/test_compile_cache.py
  --ignore tests/sharding/test_sharding_gpu.py"

# One sanitizer crashes under pytest-xdist's many processes, so each share of the tests gets its own.
logs=build/sanitizer/$check
rm -rf "$logs" && mkdir -p "$logs"
JAX_PLATFORMS=cpu $pytest --collect-only -q -m "$selection" -k "$names" $ignored "$@" >"$logs/all" || { cat "$logs/all"; exit 1; }
grep :: "$logs/all" | split -e -n "r/$jobs" - "$logs/share-"

# XLA probes the driver with calls that may fail, so API errors are not reported. On a busy machine Python takes more
# than the default ten seconds to reach CUDA, and the run then hangs.
status=0
ls "$logs"/share-* | xargs -P "$jobs" -I {} sh -c "compute-sanitizer $options --error-exitcode 1 --report-api-errors no \
  --launch-timeout 300 --target-processes application-only $pytest -v @{} >{}.log 2>&1 \
  || { echo 'FAILED: see {}.log'; exit 1; }" || status=1
grep -hE '^=+ .*(SUMMARY:| in [0-9.]+s)' "$logs"/*.log
exit $status
