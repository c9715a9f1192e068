import jax
import pytest


@pytest.fixture(autouse=True, scope="module")
def _compile_quickly(request):
    """These tests spend their time compiling. With --every-family they get the usual code."""
    jax.config.update(
        "jax_disable_most_optimizations", not request.config.getoption("--every-family")
    )
    yield
    jax.config.update("jax_disable_most_optimizations", False)
