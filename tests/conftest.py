import gc
import os
import tempfile
from pathlib import Path

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
import pytest

MAPS = Path("/proc/self/maps")


def pytest_addoption(parser):
    parser.addoption(
        "--every-family",
        action="store_true",
        help="give all families the slower tests, which otherwise go to one of each kind",
    )


def pytest_configure(config):
    """The suite's time goes into compiling. With --every-family it gets the usual code.

    The settings go into the environment too, for the workers and any other processes.
    """
    gc.set_threshold(200_000, 50, 1000)  # tracing makes many objects, and few cycles
    if config.getoption("--every-family"):
        return
    if jax.__version_info__ < (0, 11):  # its older emitters take a third less time
        flags = os.environ.get("XLA_FLAGS", "")
        os.environ["XLA_FLAGS"] = f"{flags} --xla_cpu_use_fusion_emitters=false"
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        folder = tempfile.TemporaryDirectory()
        config.add_cleanup(folder.cleanup)
        os.environ["JAX_COMPILATION_CACHE_DIR"] = folder.name
    os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
    os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"
    jax.config.update("jax_compilation_cache_dir", os.environ["JAX_COMPILATION_CACHE_DIR"])
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    jax.config.update("jax_disable_most_optimizations", True)


@pytest.fixture
def optimised():
    """For tests that compute much, or that check what the compiler may do to rounding."""
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", before)


class Precision:
    """One of the two ways in: NumPy in float64, or JAX arrays in float32."""

    def __init__(self, name):
        self.double = name == "float64"
        self.rtol = 1e-9 if self.double else 2e-3

    def __call__(self, tree):
        convert = np.asarray if self.double else jnp.asarray
        return jax.tree.map(
            lambda a: convert(a, float), tree, is_leaf=lambda node: isinstance(node, list)
        )


@pytest.fixture(params=["float64", "float32"])
def precision(request):
    return Precision(request.param)


@pytest.fixture
def rng():
    return np.random.default_rng(20130101)


@pytest.fixture
def compilations():
    """A list that gains an entry for each program that is compiled, or read from the cache."""
    seen = []

    def listen(event, *_, **__):
        if event.endswith("jaxpr_to_mlir_module_duration"):
            seen.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield seen
    jax.monitoring.unregister_event_duration_listener(listen)


@pytest.fixture(autouse=True)
def _release_compiled_code():
    """Between tests, or the library would do it within one that counts compilations."""
    programs = jax.extend.backend.get_backend().live_executables
    before = len(programs()) // 32
    yield
    if len(programs()) // 32 > before and MAPS.exists() and MAPS.read_bytes().count(b"\n") > 35_000:
        jax.clear_caches()
        gc.collect()
