"""Families that are wrong on purpose. The right ones are checked with the rest of the catalogue."""

import dataclasses

import jax.numpy as jnp
import pytest
from jax.scipy.special import gammaln

import expfam_jax as ef
from expfam_jax.inference import check_family

F, S = ef.families, ef.support


def altered(family, **changes):
    return ef.Family.defined_by(dataclasses.replace(family.definition, **changes))


def gamma(log_partition):
    return ef.Family(log_partition, lambda x: (jnp.log(x), x), support=S.interval(0))


def stock(eta):
    return gammaln(eta[0] + 1) - (eta[0] + 1) * jnp.log(-eta[1])


WRONG = {
    "a constant": (gamma(lambda eta: stock(eta) + 0.001), ["does not normalise"]),
    "off by one": (
        gamma(lambda eta: gammaln(eta[0] + 2) - (eta[0] + 2) * jnp.log(-eta[1])),
        ["does not normalise", "not the mean of T"],
    ),
    "a sign": (ef.Family(lambda eta: jnp.log(-eta), lambda x: x), ["not convex"]),
    "convex only nearby": (ef.Family(lambda eta: jnp.log1p(eta**2), lambda x: x), ["not convex"]),
    "a saddle": (
        ef.Family(lambda e: e[0] ** 2 + e[1] ** 2 + 3 * e[0] * e[1], lambda x: (x, x**2)),
        ["not convex"],
    ),
    "no base measure": (
        ef.Family(jnp.exp, lambda x: x, support=S.integers(0)),
        ["give log_base_measure=", "not the mean of T"],
    ),
    "redundant": (
        ef.Family(lambda eta: jnp.logaddexp(*eta), lambda x: (x, 1 - x), support=S.points([0, 1])),
        ["not of full rank: entry 1"],
    ),
    "curved": (ef.curved(F.normal(), lambda t: (t, -(t**2)), 1.0), ["fills 1 of the 2"]),
    "never finite": (ef.Family(lambda eta: jnp.log(-1 - eta**2), lambda x: x), ["not finite"]),
    "a sampler": (
        altered(
            F.bernoulli(), sampler=lambda key, eta, shape: F.bernoulli().sample(key, -eta, shape)
        ),
        ["the sampler's draws give"],
    ),
    "a sampler's spread": (
        altered(F.laplace(), sampler=lambda key, eta, shape: jnp.full(shape, -1 / eta)),
        ["variances of T"],
    ),
    "names": (altered(F.bernoulli(), to_natural=lambda p: p), ["to_natural", "closed_form"]),
    "vectors": (altered(F.dirichlet(), log_base_measure=lambda x: 0.2), ["does not normalise"]),
    "directions": (
        altered(F.von_mises_fisher(), log_base_measure=lambda x: 0.0),
        ["does not normalise"],
    ),
}


@pytest.mark.parametrize("case", WRONG)
def test_each_fault_is_named(case):
    family, phrases = WRONG[case]
    report = check_family(family)
    assert not report.ok
    assert len(report.problems) == len(phrases), report
    for phrase in phrases:
        assert phrase in str(report)
    if case in ("redundant", "curved"):
        assert not report.full_rank


def test_a_false_branch_beyond_a_pole_is_no_fault():
    assert str(check_family(gamma(stock))) == "No problem was found."


def test_what_cannot_be_checked_is_listed():
    report = check_family(ef.Family(stock, lambda x: (jnp.log(x), x)))
    assert report.ok
    assert "That needs a support=" in report.unchecked[0]


def test_a_point_may_be_given():
    far = ef.Family(lambda eta: -jnp.log(-1000 - eta), lambda x: x)
    assert "Pass eta=" in str(check_family(far))
    assert check_family(far, -1001.0).ok
    with pytest.raises(ValueError, match="several fixed numbers"):
        check_family(F.binomial([3, 4]))
