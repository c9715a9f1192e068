"""`em` on chunks, against plain EM in NumPy and against the fit in memory."""

import pickle

import jax
import numpy as np
import optax
import pytest
from scipy import special, stats

import expfam_jax as ef
from expfam_jax.core import chunks
from expfam_jax.latent import passes
from tests.slow import needs_every_family

MIXTURE = ef.latent.mixture(ef.families.poisson(), 2)
INIT = {"weights": np.array([0.5, 0.5]), "rate": np.array([1.0, 9.0])}
ROWS = 20_000  # more than the sample holds


@pytest.fixture(autouse=True)
def _short_blocks(monkeypatch):
    monkeypatch.setattr(passes, "LONGEST_BLOCK", 4096)


@pytest.fixture
def x(rng):
    return rng.poisson(np.where(rng.random(ROWS) < 0.3, 2, 7)).astype(float)


def joint(x, weights, rate):
    return np.log(weights) + stats.poisson.logpmf(x[:, None], rate)


def totals(x, weights, rate):
    shares = special.softmax(joint(x, weights, rate), axis=1)
    return np.array([shares.mean(0), x @ shares / len(x)])


def test_a_mixture_reaches_the_maximum(x, precision):
    parts = [precision(part) for part in np.split(x, [3, 3, 9000])]
    result = ef.em(MIXTURE, ef.Chunks(parts), init=INIT)
    values, repeats = np.unique(x, return_counts=True)
    weights, rate = INIT.values()
    for _ in range(500):
        shares = repeats[:, None] * special.softmax(joint(values, weights, rate), axis=1)
        weights, rate = shares.sum(0) / ROWS, values @ shares / shares.sum(0)

    def value(point):
        return repeats @ special.logsumexp(joint(values, [point[0], 1 - point[0]], point[1:]), 1)

    top, moves = np.r_[weights[0], rate], 1e-4 * np.eye(3)
    hessian = [
        [
            value(top + a + b) - value(top + a - b) - value(top - a + b) + value(top - a - b)
            for a in moves
        ]
        for b in moves
    ]
    errors = np.sqrt(np.diag(np.linalg.inv(-np.array(hessian) / 4e-8)))[1:]
    assert result.converged
    assert result.n == ROWS
    assert result.params["rate"].dtype == parts[0].dtype
    assert (abs(result.params["rate"] - rate) < errors * (1e-5 if precision.double else 0.02)).all()
    np.testing.assert_allclose(result.log_likelihood, value(top), precision.rtol / 100)
    if precision.double:
        np.testing.assert_allclose(result.stderr["rate"], errors, 1e-3)


def test_what_needs_the_rows_or_another_pass(x):
    result = ef.em(MIXTURE, ef.Chunks(lambda: np.split(x, 4)), init=INIT)
    with pytest.raises(ValueError, match="does not keep them"):
        ef.inference.bootstrap(result, 10)
    with pytest.raises(ValueError, match="Read stderr before pickling"):
        _ = pickle.loads(pickle.dumps(result)).stderr
    assert result.rate == pickle.loads(pickle.dumps(result)).rate


def test_a_large_file_is_streamed(x, tmp_path, monkeypatch):
    monkeypatch.setattr(chunks, "LARGE_FILE", 1000)
    np.save(tmp_path / "x.npy", x)
    result = ef.em(MIXTURE, np.load(tmp_path / "x.npy", mmap_mode="r"), init=INIT)
    assert result.log_likelihood == ef.em(MIXTURE, ef.Chunks([x]), init=INIT).log_likelihood
    np.testing.assert_array_equal(result._rows.x, x)


@pytest.mark.parametrize("one_shot", [True, False])
def test_online_em_follows_its_recursion(x, one_shot):
    parts, schedule = np.split(x, 8), optax.linear_schedule(1.0, 0.3, 5)
    source = ef.Chunks(iter(parts) if one_shot else parts)
    with pytest.warns(ef.FitWarning, match="not shown to be at it"):
        result = ef.em(MIXTURE, source, init=INIT, step_size=schedule)
    running, (weights, rate) = 0, INIT.values()
    for step, part in enumerate(parts):
        running += float(schedule(step)) * (totals(part, weights, rate) - running)
        weights, rate = running[0], running[1] / running[0]
    value = np.nan if one_shot else special.logsumexp(joint(x, weights, rate), 1).sum()
    assert (result.status, result.n) == (ef.Status.MAX_ITER, ROWS)
    np.testing.assert_allclose(result.params["rate"], rate, 1e-6)
    np.testing.assert_allclose(result.log_likelihood, value)
    assert np.isnan(result.stderr["rate"]).all() == one_shot


def test_refusals(x):
    x[10_000] = -1
    for source, options, error, text in [
        (ef.Chunks(np.split(x, 5)), {}, ValueError, "In row 10000, x is -1"),
        (ef.Chunks(np.split(x, 5)), {"step_size": 0.5}, ValueError, "In row 10000, x is -1"),
        (ef.Chunks(iter([x])), {}, TypeError, "can be read only once"),
        (ef.Chunks([x.reshape(2, -1)]), {}, ValueError, "one model to a stream"),
        (ef.Chunks([x]), {"groups": "g"}, TypeError, "one model to a stream"),
        (x, {"step_size": 0.5}, TypeError, "needs ef.Chunks"),
    ]:
        with pytest.raises(error, match=text):
            ef.em(MIXTURE, source, init=INIT, **options)


def test_the_steps_of_an_hmm_are_those_of_its_sequences(x):
    model, options = ef.latent.hmm(ef.families.poisson(), 2), {"tol": 0, "max_iter": 1}
    init = {"initial": [0.5, 0.5], "transition": [[0.9, 0.1], [0.2, 0.8]], "rate": INIT["rate"]}
    parts = [{"x": part, "n": [1] * 2000 + [2] * 1000} for part in np.split(x, 5)]
    with pytest.warns(ef.FitWarning, match="MAX_ITER"):
        result = ef.em(model, "x", lengths="n", data=ef.Chunks(parts), init=init, **options)
    initial, transition, rate = (result.params[name] for name in init)
    emitted = stats.poisson.pmf(x.reshape(5, -1, 1), rate)
    pairs = initial * emitted[:, 2000::2] @ transition * emitted[:, 2001::2]
    value = np.log(emitted[:, :2000] @ initial).sum() + np.log(pairs.sum(-1)).sum()
    assert result.log_likelihood == pytest.approx(value, 1e-12)


def test_sequences_are_packed_whole():
    first = np.isin(np.arange(16), [0, 2, 3, 5, 14]).astype(float)
    rows = passes.Rows(np.arange(16.0), first=first)
    blocks = list(passes.pack([rows, rows], 4, float))
    assert [block.used for block in blocks] == [3, 2, 9, 4, 3, 9, 2]
    assert [len(block.rows.x) for block in blocks] == [4, 4, 16, 4, 4, 16, 4]


def _case(name, rng, x):
    """A model, the arguments in memory, and each chunk's part of them."""
    halves, weights = (slice(8000), slice(8000, None)), rng.integers(0, 4, ROWS) + (x > 1)
    if name == "hmm":
        states = (rng.random(ROWS) < 0.1).cumsum() % 2
        x, lengths = rng.poisson(2 + 5 * states), ([5000, 3000], [400] * 30)
        parts = [{"x": x[at], "lengths": own} for at, own in zip(halves, lengths, strict=True)]
        whole = {"x": x, "lengths": np.concatenate(lengths)}
        return ef.latent.hmm(ef.families.poisson(), 2), whole, parts
    model, whole = MIXTURE, {"x": np.where(rng.random(ROWS) < 0.01, np.nan, x), "weights": weights}
    if name == "missing":
        x = 1e9 + rng.normal(size=(ROWS, 2)).cumsum(1)
        model, whole = (
            ef.latent.missing_normal(),
            {"x": np.where(rng.random(x.shape) < 0.1, np.nan, x)},
        )
    if name == "censored":
        model = ef.latent.censored(ef.families.exponential())
        whole = {"x": ef.Interval(x, x + 1)}
    return model, whole, [jax.tree.map(lambda a, at=at: a[at], whole) for at in halves]


@pytest.mark.parametrize("name", ["hmm", "prior", "missing", "censored"])
def test_the_fit_is_that_in_memory(name, rng, x, request):
    needs_every_family(request)
    model, whole, parts = _case(name, rng, x)
    options = {"prior": ef.Prior(4.0, 500.0), "nan_policy": "omit"} if name == "prior" else {}
    result = ef.em(model, data=ef.Chunks(parts), **{key: key for key in whole}, **options)
    expected = ef.em(model, **whole, **options)
    assert result.converged
    assert (result.n, result.df) == (expected.n, expected.df)
    assert result.log_likelihood == pytest.approx(expected.log_likelihood, abs=1e-3)
    for key, error in expected.stderr.items():
        assert (abs(result.params[key] - expected.params[key]) < 1e-4 * error).all()
        np.testing.assert_allclose(result.stderr[key], error, 1e-5)
