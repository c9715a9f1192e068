"""What comes in goes out, and what is compiled is compiled once."""

import subprocess
import sys

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import expfam_jax as ef
from tests.checks import assert_close, assert_same_fit

F = ef.families


def everything(result):
    fields = (result.params, result.stderr, result.cov, result.confint(), result.aic, result.bic)
    return jax.tree.leaves(
        (*fields, result.log_prob([1.0, 2.0]), result.estimate(lambda eta: eta[0]))
    )


def test_numpy_in_gives_float64_numpy_and_leaves_jax_as_it_was(rng):
    result = ef.fit(F.gamma(), rng.gamma(2, size=(3, 20)).astype(np.float32))
    assert {(type(leaf), leaf.dtype) for leaf in everything(result)} == {
        (np.ndarray, np.dtype("f8"))
    }
    assert jnp.zeros(1).dtype == np.float32


@pytest.mark.parametrize(("x64", "dtype"), [(False, "f4"), (True, "f4"), (True, "f8")])
def test_jax_in_keeps_its_dtype(x64, dtype, rng):
    with jax.enable_x64(x64):
        for leaf in everything(ef.fit(F.gamma(), jnp.asarray(rng.gamma(2, size=(3, 20)), dtype))):
            assert isinstance(leaf, jax.Array)
            assert leaf.dtype == dtype


def test_jit_and_vmap_agree_with_the_eager_batch_and_do_not_warn(rng):
    x = jnp.asarray(rng.gamma(2, size=(4, 3, 20))).at[0, 0, 0].set(-1).at[1, 1].set(2)
    with pytest.warns(ef.FitWarning):
        eager = ef.fit(F.gamma(), x)
    assert_same_fit(jax.vmap(lambda x: ef.fit(F.gamma(), x))(x), eager, 1e-4)
    assert_close(jax.jit(lambda x: ef.fit(F.gamma(), x).stderr)(x), eager.stderr, 1e-4)
    assert jax.jit(lambda x: ef.fit(F.gamma(), x).status)(x[0, 0]) == ef.Status.BAD_DATA


def test_groups_and_merging_under_jit(rng):
    x, labels = rng.normal(size=3000), rng.integers(0, 30, 3000) ** 2 // 100

    @jax.jit
    def halves(x):
        parts = (
            ef.summarize(F.normal(), x[s], groups=labels[s]) for s in (np.s_[:900], np.s_[900:])
        )
        return ef.fit(F.normal(), sum(parts))

    assert_same_fit(halves(jnp.asarray(x)), ef.fit(F.normal(), x, groups=labels), 1e-4)


def test_gradients_of_a_users_family_and_zero_for_failed_fits(rng):
    family = ef.Family(F.gamma().log_partition, F.gamma().statistic)
    x = rng.gamma(3, size=(4, 20))
    x[1], x[2, 0], x[3, 0] = 2.0, np.nan, -1.0
    step = rng.normal(size=20) * 1e-5

    def loss(x):
        result = ef.fit(family, x)
        return (result.eta[0] ** 2 + result.stderr["eta"][1] + result.log_likelihood).sum()

    with jax.enable_x64(True):
        gradient = np.asarray(jax.grad(loss)(jnp.asarray(x)))
    assert (gradient[1:] == 0).all()
    assert gradient[0] @ step == pytest.approx(
        (loss(x[0] + step) - loss(x[0] - step)) / 2, rel=1e-6
    )


def test_gradient_in_the_data_through_a_frame(rng):
    x = jnp.asarray(rng.normal(5, 2, size=20))
    gradient = jax.grad(lambda x: ef.fit(F.normal(), x).params["variance"])(x)
    assert_close(gradient, jax.grad(jnp.var)(x), atol=1e-6)


@pytest.mark.parametrize("shape", [(30,), (7, 30), (5000, 30)])
def test_a_second_call_traces_nothing(shape, precision, rng):
    """Not even for a new call of the factory, with a new fixed number."""
    limit = {}

    def counted(function):
        return lambda *args: (limit["guard"]() if limit else None, function(*args))[1]

    @ef.family_factory(shape=ef.support.interval(0))
    def erlang(shape):
        return ef.Family(counted(lambda eta: -shape * jnp.log(-eta)), counted(lambda x: x))

    def call(k):
        x = rng.exponential(size=shape)
        result = ef.fit(erlang(k), precision(x))
        assert_close(result.stderr["eta"], np.sqrt(k / 30) / x.mean(-1), precision.rtol)

    call(2)
    chex.clear_trace_counter()
    guard = chex.assert_max_traces(lambda tracer: None, n=0)
    limit["guard"] = lambda: guard(jnp.zeros(()) + jax.lax.iota(float, 1))
    call(3)
    with pytest.raises(AssertionError, match="traced"):
        ef.fit(erlang(3), precision(np.ones((2, 20_000))))


def test_many_lengths_share_a_few_compilations(rng):
    traces = []
    family = ef.Family(jnp.exp, lambda x: traces.append(None) or x)
    ef.fit(family, [1.0, 2.0])
    per_compilation = len(traces)
    for length in rng.integers(2, 5000, 200):
        ef.fit(family, rng.poisson(20, length))
    assert len(traces) <= 8 * per_compilation


def test_importing_loads_no_frame_library():
    code = "import sys, expfam_jax; print({'pandas', 'narwhals', 'polars'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
