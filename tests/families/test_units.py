"""A change of units changes a fit only as it must."""

import warnings

import numpy as np
import pytest

import expfam_jax as ef
from tests.checks import assert_close
from tests.families.registry.scalars import SCALARS
from tests.slow import needs_every_family

F = ef.families

POWERS = {"shape": 0, "rate": -1, "scale": 1, "spread": 2}  # of the unit, in each parameter


def units(precision):
    return np.array([1, 1e-30, 1e30] if precision.double else [1, 1e-15, 1e15])


def check(result, unit, x, precision):
    rtol = 1e-11 if precision.double else 2e-4
    np.testing.assert_array_equal(result.status, ef.Status.CONVERGED)
    for field in (result.params, result.stderr):
        for name, value in field.items():
            assert_close(np.asarray(value, float) / unit ** POWERS[name], float(value[0]), rtol)
    expected = float(result.log_likelihood[0]) - len(x) * np.log(unit)
    assert_close(result.log_likelihood, expected, rtol)


@pytest.mark.parametrize(
    "name", ["inverse_gamma", "nakagami", "half_normal", "rayleigh", "maxwell", "levy", "weibull"]
)
def test_scale_families(name, precision, rng, request):
    needs_every_family(request, precision.double or name in ("rayleigh", "weibull"))
    x, unit = SCALARS[name].draw(rng, 200), units(precision)
    check(ef.fit(SCALARS[name].family, precision(unit[:, None] * x)), unit, x, precision)


@pytest.mark.parametrize(("name", "fixed"), [("pareto", 1.5), ("laplace", -2)])
def test_families_whose_fixed_number_has_units(name, fixed, precision, rng, request):
    needs_every_family(request, precision.double)
    x, unit = SCALARS[name].draw(rng, 200), units(precision)
    result = ef.fit(getattr(F, name)(fixed * unit), precision(unit[:, None] * x))
    check(result, unit, x, precision)


def test_a_weibull_whose_statistic_would_overflow(precision, rng):
    x, unit = rng.weibull(50, 200), units(precision)[[0, 2, 2]]
    result = ef.fit(F.weibull(50), precision(unit[:, None] * x))
    check(result, unit, x, precision)
    assert_close(result.params["scale"][0], np.mean(x**50) ** (1 / 50), precision.rtol / 100)


def test_a_weibull_whose_eta_would_overflow_is_right_or_says_so(precision, rng):
    x, unit = rng.weibull(50, 200), units(precision)[[0, 1, 1]]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ef.FitWarning)
        result = ef.fit(F.weibull(50), precision(unit[:, None] * x))
    if result.converged.all():
        check(result, unit, x, precision)
    else:
        assert result.status[1] == ef.Status.IMPRECISE
