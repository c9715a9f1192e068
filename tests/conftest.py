import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest


def pytest_addoption(parser):
    parser.addoption(
        "--every-family",
        action="store_true",
        help="give all families the slower tests, which otherwise go to one of each kind",
    )


def pytest_configure(config):
    """The suite's time goes into compiling, which JAX 0.10's older emitters do a third faster."""
    if jax.__version_info__ < (0, 11) and not config.getoption("--every-family"):
        flags = os.environ.get("XLA_FLAGS", "")
        os.environ["XLA_FLAGS"] = f"{flags} --xla_cpu_use_fusion_emitters=false"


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


@pytest.fixture(autouse=True, scope="module")
def _release_compiled_code():
    """Thousands of live executables would exhaust the process's memory maps."""
    yield
    jax.clear_caches()
