name: wheels

on:
  push:
    tags: ["v*"]
  pull_request:
    paths: [.github/workflows/wheels.yml, CMakeLists.txt, pyproject.toml, tools/with_cuda12.sh]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  manylinux:
    name: manylinux ${{ matrix.arch }}
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        include:
          - { arch: x86_64, runner: ubuntu-24.04 }
          - { arch: aarch64, runner: ubuntu-24.04-arm }
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false

      # With CUDA 12, so that one wheel serves both major versions. The container gets a copy of the checkout.
      - uses: mamba-org/setup-micromamba@v2
      - run: tools/with_cuda12.sh true

      - uses: pypa/cibuildwheel@v3.2.1
        env:
          # The cp312 wheel is abi3, and so serves every later Python.
          CIBW_BUILD: cp311-manylinux_* cp312-manylinux_*
          CIBW_ENVIRONMENT_LINUX: CUDACXX=/project/build/cuda12/bin/nvcc
          CIBW_ARCHS_LINUX: ${{ matrix.arch }}
          CIBW_MANYLINUX_X86_64_IMAGE: manylinux_2_28
          CIBW_MANYLINUX_AARCH64_IMAGE: manylinux_2_28
          # Without a GPU the report passes even if the CUDA module is missing, so import that too.
          CIBW_TEST_COMMAND: python -m jax_rope && python -c "import jax_rope._cuda"

      - uses: actions/upload-artifact@v4
        with:
          name: wheels-${{ matrix.arch }}
          path: wheelhouse/*.whl
          if-no-files-found: error
