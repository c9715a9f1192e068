"""Latent models on real data, with default settings, against R's and hmmlearn's answers.

The reference for a mixture or a chain is the best of 50 to 1,000 random starts. Those for censored
data are survreg's, restated in the family's own parameters by the delta method.
"""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.special import gammaln

import expfam_jax as ef
from tests.checks import assert_close
from tests.latent import data

F, L = ef.families, ef.latent
REFERENCE = json.loads(Path(__file__).with_name("reference_values.json").read_text())


def linkage_logits(theta):
    """The complete data split the first cell, of probability 1/2 + θ/4, in two."""
    p = jnp.stack([2, theta, 1 - theta, 1 - theta, theta]) / 4
    return jnp.log(p[:-1] / p[-1])


def given_four_cells(eta, x):
    return x[0] * jnp.logaddexp(eta[0], eta[1]) + x[1] * eta[2] + x[2] * eta[3]


LINKAGE = ef.LatentModel(
    ef.curved(F.multinomial(5, 197), linkage_logits, 0.5),
    given_four_cells,
    event_ndim=1,
    log_base_measure=lambda x: gammaln(x.sum() + 1) - gammaln(x + 1).sum(),
)


class Problem(NamedTuple):
    model: Any
    load: Callable
    options: dict = {}

    def fit(self, **more):
        return ef.em(self.model, self.load(), **self.options, **more)


PROBLEMS = {
    "mixture_faithful_waiting_k2": Problem(L.mixture(F.normal(), 2), lambda: data.faithful()[:, 1]),
    "mixture_faithful_2d_k2": Problem(L.mixture(F.multivariate_normal(), 2), data.faithful),
    "mixture_galaxies_k3": Problem(L.mixture(F.normal(), 3), data.galaxies),
    "mixture_poisson_times_deaths_k2": Problem(
        L.mixture(F.poisson(), 2), lambda: np.arange(10), {"weights": data.DEATH_NOTICE_DAYS}
    ),
    "mixture_latent_class_carcinoma_k2": Problem(
        L.mixture(ef.independent(F.bernoulli()), 2), data.carcinoma
    ),
    "hmm_poisson_earthquakes_k2": Problem(L.hmm(F.poisson(), 2), data.earthquakes),
    "hmm_poisson_earthquakes_k3": Problem(L.hmm(F.poisson(), 3), data.earthquakes),
    "censored_exponential_gehan": Problem(L.censored(F.exponential()), data.gehan),
    "censored_normal_tobin": Problem(L.censored(F.normal()), data.tobin),
    "missing_mvn_airquality": Problem(L.missing_normal(), data.airquality),
    "em_genetic_linkage": Problem(LINKAGE, lambda: data.LINKAGE[None]),
}


def having(field):
    names = [name for name, case in REFERENCE.items() if field in case]
    return pytest.mark.parametrize("name", names)


@having("log_likelihood")
def test_nearly_every_seed_reaches_the_maximum(name):
    (model, load, options), case = PROBLEMS[name], REFERENCE[name]
    x = load()
    results = [ef.em(model, x, seed=seed, **options) for seed in range(20)]
    gaps = np.array([result.log_likelihood for result in results]) - case["log_likelihood"]
    [reached] = np.nonzero(np.abs(gaps) < 1e-6)
    assert len(reached) >= 19, gaps
    for result in (results[seed] for seed in reached):
        assert result.status == ef.Status.CONVERGED
        # The absolute part is for the probabilities that are 0 at the maximum.
        assert_close(result.params, case["params"], 2e-5, 1e-6)
        for field in case.keys() & {"n", "df", "aic", "bic"}:
            np.testing.assert_allclose(getattr(result, field), case[field], 1e-8, err_msg=field)


@having("stderr")
def test_standard_errors(name):
    assert_close(PROBLEMS[name].fit().stderr, REFERENCE[name]["stderr"], 2e-5)


@having("on_boundary")
def test_a_probability_of_0_or_1_has_no_standard_error(name):
    case, stderr = REFERENCE[name], PROBLEMS[name].fit().stderr
    p = np.array(case["params"]["p"])
    np.testing.assert_array_equal(np.isnan(stderr["p"]), np.minimum(p, 1 - p) < 1e-10)
    assert np.isnan(stderr["p"]).sum() == case["on_boundary"]
    assert np.isfinite(stderr["weights"]).all()


@having("viterbi")
def test_the_viterbi_path(name):
    path = PROBLEMS[name].fit().predict(PROBLEMS[name].load())
    assert "".join(map(str, path)) == REFERENCE[name]["viterbi"]


def test_the_linkages_information_and_rate():
    case, result = REFERENCE["em_genetic_linkage"], PROBLEMS["em_genetic_linkage"].fit()
    complete, missing = result.complete_information, result.missing_information
    assert complete.shape == missing.shape == (1, 1)
    assert_close(complete, case["complete_information"], 1e-5)
    assert_close(complete - missing, case["observed_information"], 1e-5)
    assert_close(result.rate, case["rate"], 1e-5)


def test_the_linkages_plain_steps():
    problem, iterates = PROBLEMS["em_genetic_linkage"], REFERENCE["em_genetic_linkage"]["iterates"]
    with pytest.warns(ef.FitWarning, match="MAX_ITER"):
        result = problem.fit(
            init={"theta": 0.5}, accelerate=False, history=True, tol=0, max_iter=len(iterates) - 1
        )
    assert_close(result.history.params["theta"], iterates)
    assert (np.diff(result.history.log_likelihood) > -1e-12).all()


@pytest.mark.parametrize("start", [(0.3, 1, 2.5), (0.5, 1, 3), (0.2, 4, 0.5)], ids=str)
def test_hasselblads_mixture_takes_few_steps(start):
    """Plain EM takes 2,586 to 2,853 steps from these starts, and R's SQUAREM 66 to 72."""
    name, (weight, *rates) = "mixture_poisson_times_deaths_k2", start
    result = PROBLEMS[name].fit(init={"weights": [weight, 1 - weight], "rate": rates})
    assert result.status == ef.Status.CONVERGED
    assert result.n_iter <= 36
    assert_close(result.log_likelihood, REFERENCE[name]["log_likelihood"], 1e-10)
    in_order = {key: value[np.argsort(rates)] for key, value in result.params.items()}
    assert_close(in_order, REFERENCE[name]["params"], 2e-5)
