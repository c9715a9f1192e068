"""Hidden Markov models, against the enumeration of all paths."""

import itertools

import jax
import numpy as np
import pytest
from scipy import special, stats

import expfam_jax as ef
from expfam_jax.latent import chains, stretches
from expfam_jax.latent.records import Rows
from expfam_jax.latent.viterbi import viterbi
from tests.checks import assert_close
from tests.latent.truth import assert_is_the_maximum

F, L = ef.families, ef.latent
COUNTS = L.hmm(F.poisson(), 2)


def paths(initial, transition, logs):
    """Every path of one sequence, with its joint log-probability."""
    every = np.array(list(itertools.product(range(len(initial)), repeat=len(logs))))
    with np.errstate(divide="ignore"):
        moves = np.log(initial[every[:, 0]]) + np.log(transition[every[:, :-1], every[:, 1:]]).sum(
            1
        )
    return every, moves + logs[np.arange(len(logs)), every].sum(1)


def by_sequence(params, x, lengths):
    logs = np.nan_to_num(stats.poisson.logpmf(x[:, None], params["rate"]))
    parts = np.split(logs, np.cumsum(lengths)[:-1])
    return [paths(params["initial"], params["transition"], part) for part in parts]


@pytest.mark.parametrize(("lanes", "in_logs"), [(1, False), (4, False), (4, True)])
def test_the_recursions(rng, lanes, in_logs):
    probabilities, logs = (
        rng.dirichlet(np.ones(3), 4),
        rng.normal(0, 400 if in_logs else 2, (11, 3)),
    )
    probabilities *= np.triu(np.ones((4, 3)), -1) if in_logs else 1
    probabilities /= probabilities.sum(1, keepdims=True)
    total, states, moves, best = 0, [], np.zeros((3, 3)), []
    for part in np.split(logs, [7, 8]):
        every, joint = paths(probabilities[0], probabilities[1:], part)
        shares = special.softmax(joint)
        total, best = total + special.logsumexp(joint), [*best, *every[joint.argmax()]]
        states += list(np.tensordot(shares, np.eye(3)[every], 1))
        np.add.at(moves, (every[:, :-1], every[:, 1:]), shares[:, None])

    @jax.jit
    def run(given, logs, first):
        rows = jax.tree.map(
            lambda a, fill: chains.into_lanes(a, lanes, fill),
            Rows(logs, None, first, first | True),
            Rows(0, None, True, False),
        )
        found = chains.smooth(given, rows, lambda step: step.x.T, None, in_logs)
        return (
            found.logs.sum(),
            chains.out_of_lanes(found.states, 11),
            found.counts[1:],
            viterbi(given, logs, first),
        )

    with jax.enable_x64(True), np.errstate(divide="ignore"):
        found = run(
            np.maximum(np.log(probabilities), -1e30), logs, np.isin(np.arange(11), [0, 7, 8])
        )
    assert_close(found, (total, np.array(states), moves, np.array(best)), 1e-9, 1e-12)


def test_the_middle_of_a_lane_is_skipped_only_if_both_its_ends_forget(rng):
    sticky = np.log(np.r_[np.full((1, 3), 1 / 3), 0.97 * np.eye(3) + 0.01])

    @jax.jit
    def both(logs):
        rows, chain = Rows(logs, first=np.zeros((400, 4), bool)), chains.Chain(sticky, False)
        found = stretches.crossing(sticky, rows._replace(used=1600), lambda s: s.x.T, False)[0]
        whole = chain.first_pass(rows, lambda s: s.x.T)[0]
        return found / found.sum((0, 1)), whole / whole.sum((0, 1))

    with jax.enable_x64(True):
        for unobserved in slice(0), slice(390), slice(150, 400):
            logs = rng.normal(0, 8, (400, 4, 3))
            logs[unobserved, 1] = 0
            assert_close(*both(logs), 1e-13)
        logs = rng.normal(0, 8, (400, 4, 3))
        assert_close(
            both(np.where(np.arange(400)[:, None, None] == 200, np.nan, logs))[0], both(logs)[1]
        )


@pytest.fixture
def sequences(rng):
    lengths = rng.integers(1, 8, 50)
    states = np.concatenate(
        [(rng.random(n) < [0.4, *[0.25] * (n - 1)]).cumsum() % 2 for n in lengths]
    )
    return rng.poisson(2 + 5 * states).astype(float), lengths


def test_ragged_sequences_with_steps_that_were_not_observed(sequences):
    x, lengths = sequences
    x[[3, 40]] = np.nan
    result = ef.em(COUNTS, x, lengths=lengths, nan_policy="omit")

    def log_likelihood(p):
        rows = np.c_[p[:3], 1 - p[:3]]
        params = {"initial": rows[0], "transition": rows[1:], "rate": p[3:]}
        return sum(special.logsumexp(joint) for _, joint in by_sequence(params, x, lengths))

    point, stderr = (
        np.r_[a["initial"][0], a["transition"][:, 0], a["rate"]]
        for a in (result.params, result.stderr)
    )
    assert_is_the_maximum(result, log_likelihood, point, stderr)
    known = by_sequence(result.params, x, lengths)
    best = np.concatenate([every[joint.argmax()] for every, joint in known])
    np.testing.assert_array_equal(result.predict(x, lengths=lengths), best)
    second = np.concatenate([special.softmax(joint) @ every for every, joint in known])
    assert_close(result.posterior(x, lengths=lengths)[:, 1], second, 1e-8)
    assert_close(np.nansum(result.log_prob(x, lengths=lengths)), result.log_likelihood)
    _, states = result.sample(0, 20_000, latent=True)
    assert abs(states[1:][states[:-1] == 0].mean() - result.params["transition"][0, 1]) < 0.02


def test_a_weight_repeats_a_sequence(sequences):
    x, lengths = sequences
    weights = np.r_[3, 0, np.ones(48)]
    first, _, rest = np.split(x, np.cumsum(lengths[:2]))
    repeated = ef.em(
        COUNTS, np.r_[first, first, first, rest], lengths=np.r_[[lengths[0]] * 3, lengths[2:]]
    )
    result = ef.em(COUNTS, x, lengths=lengths, weights=weights)
    assert_close(result.params, repeated.params, 1e-5)
    assert_close(result.bic, repeated.bic)
    with pytest.raises(ValueError, match="whole sequence"):
        ef.em(COUNTS, x, lengths=lengths, weights=np.arange(len(x)))


def test_zeros_stay_even_where_the_data_return_to_a_state_that_was_left(rng):
    """For a while the second state is likelier by far more than the floats can hold."""
    x = rng.poisson(np.repeat([10, 1000, 10, 1000], [60, 3, 60, 60]))
    init = {"initial": [1, 0], "transition": [[0.9, 0.1], [0, 1]], "rate": [10, 1000]}
    result = ef.em(COUNTS, x, init=init)
    assert_close(result.params["rate"], [x[:123].mean(), x[123:].mean()])
    assert_close(result.params["transition"], [[122 / 123, 1 / 123], [0, 1]])
    assert result.df == 3
    assert np.isnan(result.stderr["transition"][1]).all()


def test_each_group_is_a_chain_of_its_own(sequences):
    x, groups = sequences[0][:120], np.arange(120) % 2
    result = ef.em(COUNTS, x, groups=groups)
    assert_close(result[1].log_likelihood, COUNTS.log_likelihood(result[1].params, x[1::2]))
    assert_close(result.log_prob(x, groups=groups)[1::2].sum(), result.log_likelihood[1])


def test_a_long_chain_in_windows_takes_the_same_steps_as_in_one_piece(rng, monkeypatch):
    states = (rng.random(70_001) < 0.002).cumsum() % 2
    x = rng.poisson(2 + 3 * states)
    init = {"initial": [0.5, 0.5], "transition": [[0.99, 0.01], [0.02, 0.98]], "rate": [2.5, 3]}

    def fit():
        model, lengths = ef.latent.hmm(ef.families.poisson(), 2), [50_000, 1, 20_000]
        with pytest.warns(ef.FitWarning, match="MAX_ITER"):
            return ef.em(model, x, lengths=lengths, init=init, tol=0, max_iter=2, accelerate=False)

    monkeypatch.setattr("expfam_jax.latent.windows._LONGEST_WINDOW", 2**14)
    found = fit()
    monkeypatch.setattr("expfam_jax.latent.windows.LONG", len(x))
    whole = fit()
    assert_close(found.params, whole.params)
    assert_close(found.log_likelihood, whole.log_likelihood)
    monkeypatch.undo()
    assert_close(found.log_prob(x, lengths=[50_000, 1, 20_000]).sum(), whole.log_likelihood)
    assert (found.predict(x) == states).mean() > 0.995
