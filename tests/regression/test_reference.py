"""Regressions on real data against R's answers, and NIST's certified least squares.

As in R, the errors of a normal, gamma or inverse Gaussian regression use Pearson's dispersion,
while its log-likelihood uses deviance / n and its AIC counts that as a parameter.
"""

import json
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import formulaic
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import expfam_jax as ef
from tests.checks import assert_close
from tests.regression import data

F = ef.families
REFERENCE = json.loads(Path(__file__).with_name("reference_values.json").read_text())
FIELDS = (
    "n",
    "stderr",
    "deviance",
    "null_deviance",
    "df_residual",
    "log_likelihood",
    "aic",
    "dispersion",
    "pearson_chi2",
)


class Model(NamedTuple):
    family: Callable
    formula: str
    load: Callable
    options: dict = {}

    def fit(self, **more):
        return ef.glm(self.family(), self.formula, data=self.load(), **self.options, **more)


KILLED = "cbind(killed, exposed - killed) ~ logdose"
CLOTTING = "lot1 ~ log(u)"
ABSENCE = "days ~ eth + sex + age + lrn"
MODELS = {
    "logistic_remission": Model(F.bernoulli, "r ~ li", data.remission),
    "logistic_birthwt": Model(
        F.bernoulli, "low ~ age + lwt + race + smoke + ptl + ht + ui + ftv", data.birthwt
    ),
    "binomial_beetle_logit": Model(F.bernoulli, KILLED, data.beetle),
    "binomial_beetle_probit": Model(F.bernoulli, KILLED, data.beetle, {"link": "probit"}),
    "binomial_beetle_cloglog": Model(F.bernoulli, KILLED, data.beetle, {"link": "cloglog"}),
    "poisson_insurance": Model(
        F.poisson, "claims ~ district + group + age + offset(log(holders))", data.insurance
    ),
    "poisson_dobson": Model(F.poisson, "counts ~ C(outcome) + C(treatment)", data.dobson),
    "poisson_epil_sandwich": Model(F.poisson, "y ~ log(base) + log(age) + trt + period", data.epil),
    "quasipoisson_quine": Model(F.poisson, ABSENCE, data.quine, {"dispersion": "pearson"}),
    "negbin_quine": Model(F.negative_binomial, ABSENCE, data.quine),
    "gamma_clotting_inverse": Model(F.gamma, CLOTTING, data.clotting),
    "gamma_clotting_log": Model(F.gamma, CLOTTING, data.clotting, {"link": "log"}),
    "invgauss_clotting": Model(F.inverse_gaussian, CLOTTING, data.clotting),
    "multinomial_housing": Model(
        lambda: F.categorical(3), "sat ~ infl + type + cont", data.housing, {"weights": "freq"}
    ),
    "longley": Model(
        F.normal,
        "employed ~ deflator + gnp + unemployed + armed + population + year",
        data.longley,
    ),
}
OSTEOSARCOMA = Model(
    F.bernoulli, "cbind(disease_free, n - disease_free) ~ li_high + male + aop", data.osteosarcoma
)


def check(result, case, rtol=1e-6, zero=1e-8):
    """`zero` is the slack of a coefficient that is exactly 0, in standard errors."""
    assert result.status == ef.Status.CONVERGED
    assert np.shape(result.coef) == np.shape(case["coef"])
    stderr = np.array(case["stderr"])
    assert_close(np.asarray(result.coef) / stderr, case["coef"] / stderr, rtol, zero)
    for field in FIELDS:
        if field in case:
            # A quasi-likelihood has no log-likelihood or AIC: None becomes NaN.
            expected = np.array(case[field], float)
            np.testing.assert_allclose(getattr(result, field), expected, rtol, err_msg=field)
    if "theta" in case:
        assert_close(result.size, case["theta"], rtol)
        # MASS's figure is 3e-6 away from the observed information at its own estimate.
        assert_close(result.size_stderr, case["se_theta"], max(rtol, 1e-5))


@pytest.mark.parametrize("name", MODELS)
def test_against_r(name):
    check(MODELS[name].fit(), REFERENCE[name])


@pytest.mark.parametrize(
    ("name", "options", "key"),
    [
        ("logistic_birthwt", {"cov": "hc0"}, "se_hc0"),
        ("poisson_epil_sandwich", {"cov": "hc0"}, "se_hc0"),
        ("poisson_epil_sandwich", {"cov": "hc0", "cluster": "subject"}, "se_cluster_unadjusted"),
        ("poisson_epil_sandwich", {"cluster": "subject"}, "se_cluster_g_over_g_minus_1"),
    ],
)
def test_sandwich_errors(name, options, key):
    case = REFERENCE[name]
    check(MODELS[name].fit(**options), case | {"stderr": case[key]})


@pytest.mark.parametrize("name", ["gamma_clotting_inverse", "gamma_clotting_log"])
def test_the_gammas_shape_by_maximum_likelihood(name):
    case = REFERENCE[name]
    dispersion = 1 / case["shape_mle"]
    expected = {
        "coef": case["coef"],
        "stderr": np.sqrt(dispersion / case["dispersion"]) * np.array(case["stderr"]),
        "dispersion": dispersion,
        "log_likelihood": case["loglik_at_shape_mle"],
    }
    check(MODELS[name].fit(dispersion="ml"), expected)


def arrays(model):
    y, X = formulaic.model_matrix(model.formula, model.load())
    return np.asarray(X, float), np.asarray(y, float)[:, 0]


@pytest.mark.parametrize(
    ("name", "load"),
    [
        ("nist_longley", lambda: arrays(MODELS["longley"])),
        ("nist_filip", data.filip),
        ("nist_wampler4", data.wampler4),
    ],
    ids=["longley", "filip", "wampler4"],
)
def test_against_nist(name, load):
    case, result = REFERENCE[name], ef.glm(F.normal(), *load())
    check(result, case, 1e-5, zero=0)
    assert_close(np.sqrt(result.dispersion), case["residual_sd"], 1e-5)
    assert_close(1 - result.deviance / result.null_deviance, case["r_squared"], 1e-5)


def test_an_exact_polynomial():
    """The variance's estimate is 0, or rounding: either way the coefficients are determined."""
    case = REFERENCE["nist_wampler1"]
    with warnings.catch_warnings(record=True, action="always") as caught:
        result = ef.glm(F.normal(), *data.wampler1())
    assert result.status in (ef.Status.CONVERGED, ef.Status.NO_MLE)
    assert len(caught) == (result.status == ef.Status.NO_MLE)
    assert_close(result.coef, case["coef"], 1e-5)
    assert_close(result.stderr, case["stderr"], atol=1e-5)
    assert_close(result.deviance, case["deviance"], atol=1e-10)


def test_quasi_complete_separation():
    """Every patient with high infiltration stayed free of disease."""
    case = REFERENCE["separation_osteosarcoma"]
    with pytest.warns(ef.FitWarning, match="NO_MLE"):
        result = OSTEOSARCOMA.fit()
    assert result.status == ef.Status.NO_MLE
    assert_close(result.coef, np.insert(case["finite_coef"], 1, np.inf), 1e-6)
    assert_close(np.delete(result.stderr, 1), case["finite_stderr"], 1e-6)
    assert not np.isfinite(result.stderr[1])
    assert_close(result.log_likelihood, case["supremum"], 1e-6)


def test_firths_correction():
    case, result = REFERENCE["separation_osteosarcoma"], OSTEOSARCOMA.fit(firth=True)
    check(result, {"coef": case["firth_coef"], "stderr": case["firth_se"]})
    assert_close(result.confint(0.95, method="profile"), case["firth_profile_ci95"], 1e-6)


@pytest.mark.parametrize(
    ("name", "formula", "per_row"),
    [
        ("logistic_remission", None, {}),
        ("logistic_birthwt", None, {}),
        ("binomial_beetle_probit", "killed ~ logdose", {"trials": lambda table: table.exposed}),
        (
            "poisson_insurance",
            "claims ~ district + group + age",
            {"offset": lambda table: np.log(table.holders)},
        ),
        ("gamma_clotting_log", None, {}),
        ("negbin_quine", None, {}),
    ],
    ids=["remission", "birthwt", "beetle", "insurance", "clotting", "quine"],
)
def test_float32(name, formula, per_row):
    model = MODELS[name]
    X, y = (
        jnp.asarray(a, jnp.float32)
        for a in arrays(model._replace(formula=formula or model.formula))
    )
    columns = {key: jnp.asarray(get(model.load()), jnp.float32) for key, get in per_row.items()}
    result = ef.glm(model.family(), X, y, **model.options, **columns)
    assert isinstance(result.coef, jax.Array)
    assert result.coef.dtype == result.stderr.dtype == jnp.float32
    check(result, REFERENCE[name], 2e-3, zero=2e-3)
