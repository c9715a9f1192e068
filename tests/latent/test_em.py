"""The driver: batches, steps, histories, transformations and refusals."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import expfam_jax as ef
from expfam_jax.numerics import backend
from tests.checks import assert_close

F, L, Status = ef.families, ef.latent, ef.Status
COUNTS = L.mixture(F.poisson(), 2)
INIT = {"weights": [0.5, 0.5], "rate": [5.0, 1.0]}


def counts(rng, shape):
    return rng.poisson(np.where(rng.random(shape) < 0.3, 2, 7)).astype(float)


def test_a_tolerance_of_zero_takes_the_textbooks_steps(rng):
    x, (weights, rate) = counts(rng, 50), map(np.array, INIT.values())
    for _ in range(7):
        shares = special.softmax(np.log(weights) + stats.poisson.logpmf(x[:, None], rate), axis=1)
        weights, rate = shares.mean(0), x @ shares / shares.sum(0)
    with pytest.warns(ef.FitWarning, match="MAX_ITER"):
        result = ef.em(COUNTS, x, init=INIT, tol=0, max_iter=7, accelerate=False, history=True)
    assert result.n_iter == 7
    assert_close(result.params, {"weights": weights, "rate": rate})
    assert_close(result.log_likelihood, np.log(stats.poisson.pmf(x[:, None], rate) @ weights).sum())
    assert_close(result.history.params["rate"][[0, 7]], [INIT["rate"], rate])


def test_the_likelihood_never_falls_and_the_path_ends_at_the_answer(rng):
    result = ef.em(COUNTS, counts(rng, 50), history=True)
    assert (np.diff(result.history.log_likelihood) > -1e-10).all()
    assert_close(result.history.params["rate"][-1], result.params["rate"])


def test_groups_with_a_bad_one(rng):
    frame = pd.DataFrame(
        {"x": counts(rng, 150), "site": rng.choice([*"abc"], 150), "w": rng.integers(0, 3, 150)}
    )
    frame.loc[(frame.site == "c") & (frame.w > 0), "x"] = -1
    frame.loc[frame.w == 0, "x"] = np.nan
    with pytest.warns(ef.FitWarning, match="BAD_DATA: 1, at 'c'"):
        result = ef.em(COUNTS, "x", weights="w", groups="site", data=frame)
    rows = frame[frame.site == "b"]
    alone = ef.em(COUNTS, rows.x.repeat(rows.w))
    part = pickle.loads(pickle.dumps(result))["b"]
    for field in ("params", "stderr", "bic", "rate"):
        assert_close(getattr(part, field), getattr(alone, field), 1e-5)
    found = result.log_prob("x", groups="site", data=frame)
    assert_close(found[rows.index], alone.log_prob(rows.x), 1e-5)
    assert result.to_frame().status.tolist() == ["CONVERGED", "CONVERGED", "BAD_DATA"]
    assert "rate[1]" in alone.summary()


@pytest.mark.parametrize("shape", [(40_000,), (300, 256)])
def test_large_jobs_thin_their_restarts_and_reach_the_same_maximum(rng, shape, monkeypatch, capsys):
    monkeypatch.setattr(backend, "CPU", backend.CPU._replace(work_in_a_call=0))
    x = counts(rng, shape)
    result = ef.em(COUNTS, x)
    values, weights = np.unique(x.reshape(-1, shape[-1])[0], return_counts=True)
    tabulated = ef.em(COUNTS, values, weights=weights)
    assert result.converged.all()
    assert_close(np.ravel(result.log_likelihood)[0], tabulated.log_likelihood, 1e-11)
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize("lengths", [range(20, 512, 17), range(17_000, 150_000, 9973)])
def test_many_lengths_compile_each_kernel_once(rng, lengths, request):
    x = counts(rng, lengths[-1])
    ef.em(COUNTS, x[: lengths[0]])
    compilations = request.getfixturevalue("compilations")
    for n in lengths[1:]:
        assert ef.em(COUNTS, x[:n]).n == n
    assert not compilations


def test_gradients_inside_jit(rng):
    x, weights = np.stack([counts(rng, 30), np.full(30, -1)]), rng.uniform(1, 2, 30)

    def loss(weights):
        result = ef.em(COUNTS, x, weights=weights, init=INIT, tol=1e-9)
        return (result.params["rate"][:, 0] + result.log_likelihood).sum(where=result.converged)

    with jax.enable_x64(True):
        gradient = jax.jit(jax.grad(loss))(weights)
    move = 1e-5 * rng.normal(size=30)
    with pytest.warns(ef.FitWarning, match="BAD_DATA"):
        up, down = (loss(weights + sign * move) for sign in (1, -1))
    assert_close(np.asarray(gradient) @ move, (up - down) / 2, 1e-5)


def test_the_log_likelihood_is_differentiable(rng):
    x = counts(rng, 30)
    found = jax.grad(lambda rate: COUNTS.log_likelihood(INIT | {"rate": rate}, x))(
        jnp.array([5.0, 1.0])
    )
    shares = special.softmax(stats.poisson.logpmf(x[:, None], INIT["rate"]), axis=1)
    assert_close(found, (shares * (x[:, None] / INIT["rate"] - 1)).sum(0), 1e-4)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model": F.poisson()}, "use ef.fit"),
        ({"model": L.censored(F.poisson())}, "takes an ef.Interval"),
        ({"lengths": [3]}, "has none"),
        ({"model": L.hmm(F.poisson(), 2), "lengths": [1, 1]}, "add up to the 3 rows"),
        ({"init": {"rate": [1, 2]}}, "keys"),
        ({"init": INIT | {"rate": [1, 2, 3]}}, r"shape \(2,\)"),
        ({"init": INIT | {"weights": [0.5, 0.6]}}, "add up to 1"),
        ({"init": INIT | {"rate": [-1, 2]}}, "out of range"),
        ({"init": INIT, "restarts": 3}, "one run"),
        ({"init": INIT | {"rate": [2, 2]}}, "are the same"),
        ({"x": [[1], [2], [3]]}, "3 samples of one row"),
        ({"tol": -1}, "not be negative"),
        ({"x": [1, 2.5, 3]}, "row 1, x is 2.5, .* whole number"),
        ({"x": [1, 2, np.nan]}, "row 2, .* missing"),
        ({"weights": [1, -1, 1]}, "row 1, .* weight is -1"),
        ({"x": []}, "no rows"),
        ({"restarts": 2**21}, "limited to 4,194,304 parameters"),
        (
            {"model": L.mixture(F.multivariate_normal(), 2), "x": np.zeros((3, 1100))},
            "limited to 524,288 statistics",
        ),
        (
            {"model": L.censored(F.poisson()), "x": ef.Interval([1, 5], [2, 3])},
            "row 1, .*low ≤ high",
        ),
    ],
)
def test_the_cause_is_named(changes, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ef.em(**{"model": COUNTS, "x": [1, 2, 3]} | changes)
