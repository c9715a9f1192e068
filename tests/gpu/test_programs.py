"""The programs that a GPU would get for the benchmark's jobs. They are made from shapes alone."""

import math
import re

import jax
import numpy as np
import pytest

import expfam_jax as ef
from benchmarks import em
from expfam_jax.numerics import backend
from tests.gpu.conftest import ON_GPU
from tests.slow import needs_every_family

F = ef.families


def _gamma(x):
    result = ef.fit(F.gamma(), x)
    return result.params, result.stderr


def _poisson(X, y):
    result = ef.glm(F.poisson(), X, y)
    return result.coef, result.stderr


def _mixture(x):
    model = ef.latent.mixture(F.multivariate_normal(), 16)
    return ef.em(model, x, init=em.clusters(100, 8, 16)[1]).params


def _chain(x):
    result = ef.em(ef.latent.hmm(F.normal(), em.STATES), x, init=em.chains(1, 100)[1])
    return result.params, result.predict(x)


def _traced(function, *shapes):
    with backend.forced(backend.ACCELERATOR):
        return jax.jit(function).trace(*(jax.ShapeDtypeStruct(s, np.float32) for s in shapes))


def _for_cuda(traced):
    """The program's text, once it is seen to stay on the device and to keep its digits."""
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert not re.search(r"callback|stablehlo\.(infeed|outfeed|send|recv)|lapack_", text)
    products = re.findall(r"stablehlo\.(?:dot|convolution).*", text)
    assert all("[HIGHEST, HIGHEST]" in product for product in products)
    return text


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (_gamma, [(10**7, 100)]),
        (_gamma, [(3 * 10**9,)]),  # more rows than int32 can count
        (_poisson, [(200, 6), (10**6, 200)]),
        (_mixture, [(10**7, 8)]),
        (_chain, [(10**7,)]),
    ],
    ids=["gamma", "long", "poisson", "mixture", "chain"],
)
def test_no_array_is_larger_than_the_data_or_a_few_blocks(function, shapes, request):
    needs_every_family(request, shapes == [(3 * 10**9,)] and not ON_GPU)
    traced, data = _traced(function, *shapes), math.prod(shapes[-1])
    found = set(re.findall(r"tensor<((?:\d+x)+)", _for_cuda(traced)))
    largest = max(math.prod(map(int, shape.split("x")[:-1])) for shape in found)
    assert largest <= max(data, 2 * backend.ACCELERATOR.block)
    if ON_GPU:
        temporaries = traced.lower().compile().memory_analysis().temp_size_in_bytes
        assert temporaries < 4 * data + 8e9


def test_a_derivative_that_is_traced_after_the_call_keeps_full_precision():
    """Wide enough for the rules of the LAPACK calls."""
    family = F.multivariate_normal()

    @jax.jit
    def entropy(x):
        return family.entropy(ef.fit(family, x).eta)

    assert "dot_general" in _for_cuda(_traced(jax.grad(entropy), (100, 6)))


@pytest.mark.parametrize("verb", ["glm", "em"])
def test_so_do_those_of_the_other_verbs(verb, request):
    needs_every_family(request, not ON_GPU)

    @jax.jit
    def total(x):
        return (_poisson(x, x[:, 0])[0] if verb == "glm" else _mixture(x)["mean"]).sum()

    assert "dot_general" in _for_cuda(_traced(jax.grad(total), (500, 8)))
