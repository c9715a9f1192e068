import math

import jax.numpy as jnp
import numpy as np
import pytest

from expfam_jax.inference import recognize

LINE, POSITIVE, UNIT = np.linspace(-2, 2, 9), np.linspace(0.5, 3, 9), np.linspace(0.1, 0.9, 9)
VECTORS = np.random.default_rng(0).uniform(0.5, 3, (12, 5))
PAIRS = VECTORS[:, :2]


def cauchy(t, x):
    return -math.log1p((x - t) ** 2)


def sloped(t, y):
    return math.log(2 * (y + t) / (1 + 2 * t))


def normal(t, x):
    return -((float(x - t[0]) / t[1]) ** 2) / 2 - math.log(t[1])


@pytest.mark.parametrize(
    ("log_density", "thetas", "xs", "dimension"),
    [
        (normal, PAIRS, LINE, 2),
        (normal, PAIRS * 1e-8, LINE * 1e-8, 2),
        (normal, PAIRS + np.array([1e9, 0]), LINE + 1e9, 2),
        (lambda t, x: normal((t, t), x), POSITIVE, LINE, 2),
        (lambda t, x: t[0] * math.log(x) - t[1] * x, PAIRS, POSITIVE, 2),
        (lambda t, x: x * math.log(t) - t - math.lgamma(x + 1), POSITIVE, range(12), 1),
        (lambda t, x: math.log(x * t + (1 - x) * (1 - t)), UNIT, [0, 1], 1),
        (lambda t, x: t @ float(x) ** np.arange(1, 6) - x**6, VECTORS, LINE, 5),
        (lambda t, x: np.log(np.exp(-((x - t) ** 2) / 2)), 20 * LINE, 10 * LINE, 1),
        (lambda t, x: -((x - t) ** 4), jnp.asarray(LINE / 3), jnp.asarray(LINE / 3), 3),
    ],
)
def test_exponential_families(log_density, thetas, xs, dimension):
    found = recognize(log_density, thetas, xs)
    assert found.is_exponential is True
    assert found.dimension == dimension, found


@pytest.mark.parametrize(
    ("log_density", "thetas", "xs", "reason"),
    [
        (lambda t, x: jnp.where(x < t, -jnp.log(t), -jnp.inf), POSITIVE, POSITIVE, "support moves"),
        (sloped, POSITIVE, UNIT, "no gap"),
        (sloped, 1 + UNIT, UNIT, "no gap"),
        (cauchy, LINE, LINE, "no gap"),
        (lambda t, x: -math.fabs(x - t), UNIT, range(-4, 5), "finer"),
        (lambda t, x: t * math.log(x) - x**t if x > 0 else -np.inf, POSITIVE, POSITIVE, "no gap"),
        (lambda t, x: np.logaddexp(-((x - t) ** 2), -x * x), LINE, LINE, "no gap"),
    ],
)
def test_others(log_density, thetas, xs, reason):
    found = recognize(log_density, thetas, xs)
    assert found.is_exponential is False
    assert found.dimension is None
    assert reason in found.reason


@pytest.mark.parametrize(
    ("log_density", "thetas", "xs"),
    [
        (cauchy, 1e-4 * LINE, 1e-4 * LINE),
        (cauchy, [0, 1], [0, 1]),
        (lambda t, x: t @ float(x) ** np.arange(1, 6), VECTORS[:4], LINE),
        (lambda t, x: t @ float(x) ** np.arange(1, 6), VECTORS, 1 + LINE / 1000),
        (lambda t, x: -math.log(t) if x < t else -np.inf, 1 + POSITIVE, UNIT),
    ],
)
def test_grids_that_cannot_decide(log_density, thetas, xs):
    found = recognize(log_density, thetas, xs)
    assert found.is_exponential is None
    assert not found
    assert "Undecided" in found.reason


def test_refusals():
    with pytest.raises(ValueError, match="one number"):
        recognize(lambda t, x: t * x, PAIRS, LINE)
    with pytest.raises(ValueError, match="finite points"):
        recognize(cauchy, [1, np.nan], LINE)
