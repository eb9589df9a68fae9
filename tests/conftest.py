"""Settings, markers and fixtures for the whole suite, which runs on JAX's default backend."""

import os

# Parallel test processes share one GPU, so none may claim most of its memory up front.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import hypothesis
import jax
import pytest

pytest.register_assert_rewrite("helpers")

jax.config.update("jax_num_cpu_devices", 8)

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")

MARKERS = {
    "gpu": "needs a GPU as the default backend, and is skipped without one",
    "hopper": "runs the fused projection, and is skipped without a Hopper GPU",
    "huge": "needs gigabytes of device memory",
    "model_sized": "runs a kernel at a real model's sizes, beyond the short walk through the kernels' paths",
    "optimized": "a module whose `jax.numpy` programs are compiled with every optimization, on the CPU too",
    "threads": "calls from several threads at once",
    "standard_promotion": "runs code that relies on implicit rank or dtype promotion",
}


def pytest_configure(config):
    for name, meaning in MARKERS.items():
        config.addinivalue_line("markers", f"{name}: {meaning}")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and jax.default_backend() != "gpu":
        pytest.skip("needs a GPU")
    if item.get_closest_marker("hopper") and getattr(jax.devices()[0], "compute_capability", None) != "9.0":
        pytest.skip("needs a Hopper GPU")


@pytest.fixture(autouse=True)
def strict_promotion(request):
    """The package must work for users who turn implicit broadcasts and casts into errors."""
    if request.node.get_closest_marker("standard_promotion"):
        yield
        return
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        yield


@pytest.fixture(autouse=True, scope="module")
def quick_compilation(request):
    """Compiling takes most of the suite's time, and LLVM's passes half of that. They come after XLA's own."""
    quick = jax.default_backend() == "cpu" and not request.node.get_closest_marker("optimized")
    jax.config.update("jax_disable_most_optimizations", quick)


@pytest.fixture(autouse=True, scope="module")
def release_compiled_programs():
    """Thousands of live programs slow the garbage collector and can exhaust the process's memory maps."""
    yield
    jax.clear_caches()


@pytest.fixture(params=["native", "xla"])
def implementation(request):
    return request.param


@pytest.fixture
def x64():
    """64-bit types for one test. `helpers.allowing(dtype)` does the same for one block."""
    with jax.enable_x64(True):
        yield
