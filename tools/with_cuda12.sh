#!/bin/sh
# Runs a command with CUDACXX naming CUDA 12's nvcc. What that builds runs on the drivers of CUDA 12 and 13 alike.
#
#   tools/with_cuda12.sh pip install ".[cuda12]"
#
# PyPI has no nvcc for CUDA 12, so the first run fetches conda-forge's into build/cuda12.
set -eu
toolkit=$(cd "$(dirname "$0")/.." && pwd)/build/cuda12

if [ ! -x "$toolkit/bin/nvcc" ]; then
  conda=$(command -v micromamba || command -v mamba || command -v conda) || {
    echo "Fetching nvcc needs micromamba, mamba or conda. Install one, or point CUDACXX at an nvcc of your own." >&2
    exit 1
  }
  "$conda" create --quiet --yes --prefix "$toolkit" --override-channels --channel conda-forge \
    cuda-nvcc-impl=12.9 cuda-cudart-static=12.9
fi

export CUDACXX="$toolkit/bin/nvcc"
exec "$@"
