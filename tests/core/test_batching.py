"""Blocks, tasks and tiles must not show in the answer, whatever the sizes."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import expfam_jax as ef
from tests.checks import assert_close

NORMAL = ef.families.normal()

pytestmark = pytest.mark.usefixtures("optimised")


@pytest.mark.parametrize(
    "shape",
    [
        (2,),
        (17, 3),
        (1025, 70),
        (70_001, 5),
        (2, 3, 20_000),
        (16_384,),
        (65_537,),
        (196_608,),
        (2, 1_100_003),
    ],
    ids=str,
)
def test_dense_sizes(shape, rng):
    x = rng.normal(1e3, size=shape)
    expected = {"mean": x.mean(-1), "variance": x.var(-1)}
    assert_close(ef.fit(NORMAL, x).params, expected)
    with jax.enable_x64(True):
        assert_close(jax.jit(ef.fit)(NORMAL, jnp.asarray(x)).params, expected)


@pytest.mark.parametrize(
    "sizes", [[2] * 3000, [2] * 3000 + [300_000], [5, 900, 70, 20_000]], ids=len
)
@pytest.mark.parametrize("shuffled", [False, True])
def test_ragged_groups(sizes, shuffled, rng):
    labels = np.repeat(np.arange(len(sizes)), sizes)
    labels = rng.permutation(labels) if shuffled else labels
    x = rng.normal(labels * 1e3)
    by_group = pd.Series(x - labels * 1e3).groupby(labels)
    result = ef.fit(NORMAL, x, groups=labels)
    assert_close(result.params["variance"], by_group.var(ddof=0).to_numpy(), 1e-6)
    assert result.n.tolist() == sizes


def test_an_empty_batch():
    result = ef.fit(ef.families.gamma(), np.ones((0, 5)))
    assert result.status.shape == result.stderr["shape"].shape == (0,)
    assert len(result.to_frame()) == 0


@pytest.mark.parametrize("shape", [(20_000_000,), (2, 1_000_000)], ids=str)
def test_long_float32_sums_stay_within_a_tenth_of_a_standard_error(shape, rng):
    x = rng.standard_gamma(3, shape, np.float32) + np.float32(1e-3)
    single, double = (ef.fit(ef.families.gamma(), a) for a in (jnp.asarray(x), x))
    for name, value in double.params.items():
        assert (np.abs(single.params[name] - value) < 0.1 * double.stderr[name]).all()


@pytest.mark.parametrize("skipped", [0, 1, 5])
@pytest.mark.parametrize("order", ["C", "F"])
def test_large_views_at_any_alignment(skipped, order, rng):
    whole = rng.normal(size=(20_011 + skipped, 67))
    x = whole[skipped:] if order == "C" else np.array(whole.T, order="F").T[skipped:]
    weights = rng.uniform(size=x.shape)
    assert_close(ef.fit(NORMAL, x).params["variance"], x.var(1))
    assert_close(
        ef.fit(NORMAL, x, weights=weights).params["mean"], np.average(x, 1, weights), atol=1e-14
    )
