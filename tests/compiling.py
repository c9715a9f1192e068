"""Fixtures for the folders whose tests spend their time compiling. Their conftests import them."""

import jax
import jax.extend
import pytest


@pytest.fixture(autouse=True, scope="module")
def _compile_quickly(request):
    """With --every-family the tests get the usual code."""
    jax.config.update(
        "jax_disable_most_optimizations", not request.config.getoption("--every-family")
    )
    yield
    jax.config.update("jax_disable_most_optimizations", False)


@pytest.fixture(autouse=True, scope="module")
def _release_compiled_code():
    """In the place of the suite's own, for modules that share their kernels."""
    yield
    if len(jax.extend.backend.get_backend().live_executables()) > 150:
        jax.clear_caches()
