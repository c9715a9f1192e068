"""On a GPU these tests use it. Elsewhere they take its path on the CPU, with all sizes shrunk."""

import jax
import pytest

from expfam_jax.numerics import backend

ON_GPU = jax.default_backend() != "cpu"

# So that small data still make several blocks, tasks, chunks and pieces of a product.
_SHRUNK = backend.ACCELERATOR._replace(block=2**14, task=2**13, chunk=2**16, summed=96)


@pytest.fixture(autouse=True, scope="module")
def _compiled_as_for_users(request):
    if ON_GPU:
        request.getfixturevalue("optimised")


@pytest.fixture
def accelerator():
    with backend.forced(None if ON_GPU else _SHRUNK):
        yield
