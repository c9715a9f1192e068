"""`fit` and `summarize` on chunks and memory-mapped files."""

import io

import jax
import jax.extend
import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import stats

import expfam_jax as ef
from expfam_jax.core import chunks, pieces, progress

NORMAL = ef.families.normal()


def split(x, *edges, axis=0):
    return np.split(x, edges, axis=axis)


def test_a_fit_to_chunks_is_that_of_their_rows(rng, precision):
    x = np.asarray(precision(rng.normal(1e9 if precision.double else 1e3, 2, 700)))
    parts = [precision(part) for part in split(x, 1, 1, 250, 500)]
    result = ef.fit(NORMAL, ef.Chunks(iter([[], *parts])))
    assert isinstance(result.n, np.float64 if precision.double else jax.Array)
    assert result.n == 700
    np.testing.assert_allclose(result.params["variance"], x.astype(float).var(), precision.rtol)


def test_groups_weights_and_gaps_in_frames_and_dicts(rng):
    frame = pd.DataFrame({"x": rng.normal(size=90), "w": rng.integers(0, 3, 90)})
    frame["g"] = [None] * 5 + ["c"] * 25 + ["b", "c"] * 15 + ["a", "c"] * 15
    frame.loc[40, "x"] = np.nan
    rest = {name: frame[name].to_numpy()[60:] for name in frame}
    source = [frame[:5], frame[5:30], frame[:0], pl.DataFrame(frame[30:60].to_dict("list")), rest]
    result = ef.fit(NORMAL, "x", weights="w", groups="g", nan_policy="omit", data=ef.Chunks(source))
    assert result.groups.tolist() == ["a", "b", "c"]
    for label, rows in frame.dropna().groupby("g"):
        assert result[label].params["variance"] == pytest.approx(rows.x.repeat(rows.w).var(ddof=0))
    with pytest.raises(ValueError, match="label in row 25 is missing"):
        ef.fit(NORMAL, "x", groups="g", data=ef.Chunks(source[1::-1]))


def test_a_batch_with_a_prior_and_a_bad_fit(rng):
    x, prior = rng.normal(size=(3, 100)), ef.Prior((0.0, 1.0), 4.0)
    x[1, 80] = np.inf
    with pytest.warns(ef.FitWarning, match="BAD_DATA: 1, at 1"):
        result = ef.fit(NORMAL, ef.Chunks(split(x, 40, 70, axis=1)), prior=prior)
    np.testing.assert_allclose(result.params["mean"][::2], x[::2].sum(1) / 104)


def test_new_lengths_do_not_compile(rng):
    def fit(lengths):
        ef.summarize(NORMAL, ef.Chunks(rng.normal(size=(3, n)) for n in lengths))
        return len(jax.extend.backend.get_backend().live_executables())

    assert fit(range(30_000, 30_004)) == fit(range(25_000, 25_010))


def test_the_negative_binomial_is_fitted_to_a_tally(rng):
    family, x = ef.families.negative_binomial(), rng.negative_binomial(3, 0.3, (2, 400))
    labels = np.repeat([7, 5], 200)
    source = [{"x": x[:, at], "g": labels[at]} for at in split(np.arange(400), 150, 300)]
    result = ef.fit(family, "x", groups="g", data=ef.Chunks(source))
    size, rows = result.params["size"][1, 0], x[1, 200:]
    values = [
        stats.nbinom.logpmf(rows, s, s / (s + rows.mean())).sum()
        for s in size * np.r_[1, 0.9999, 1.0001]
    ]
    assert result.log_likelihood[1, 0] == pytest.approx(values[0])
    assert values[0] > max(values[1:])
    with pytest.raises(ValueError, match=r"In row 3, x is 0\.5"):
        ef.fit(family, ef.Chunks([[1, 2], [3, 0.5]]))


def test_a_large_file_is_streamed(rng, tmp_path, monkeypatch):
    monkeypatch.setattr(chunks, "LARGE_FILE", 1000)
    monkeypatch.setattr(chunks, "LONGEST", 1024)
    np.save(tmp_path / "x.npy", rng.normal(size=5000).astype("f4"))
    x, labels = np.load(tmp_path / "x.npy", mmap_mode="r"), ["u"] * 4000 + ["v"] * 1000
    stream = chunks.stream_of({"x": x}, None, title="fit", progress=False)
    assert [first for first, _ in stream] == [0, 1024, 2048, 3072, 4096]
    result = ef.fit(NORMAL, x, groups=labels)
    assert result["v"].params["variance"] == pytest.approx(x[4000:].astype(float).var(), 1e-12)


@pytest.mark.parametrize(
    ("source", "options", "error", "text"),
    [
        ([[1, 2], [], [3, np.nan]], {}, ValueError, "In row 3, x is nan"),
        ([[], []], {}, ValueError, "no rows"),
        ([[np.nan]], {"nan_policy": "omit"}, ValueError, "no rows"),
        ([np.ones(2), np.ones((3, 2))], {}, ValueError, "chunk at row 2 differs"),
        ([[1, 2]], {"weights": [1, 1]}, TypeError, "weights must come in them"),
        ([{"x": [1, 2]}], {}, TypeError, "go in data="),
        (np.arange(3.0), {}, ValueError, "no rows in it"),
    ],
)
def test_refusals(source, options, error, text):
    with pytest.raises(error, match=text):
        ef.fit(NORMAL, ef.Chunks(source), **options)


def test_a_later_pass_must_give_the_same_rows():
    passes = iter([[[1, 2], [3]], [[3], [2, 1]], [[1, 2, 4]], []])
    stream = chunks.stream_of({"x": ef.Chunks(passes.__next__)}, None, title="em", progress=False)
    assert len(list(stream)) == len(list(stream))
    for text in ("other values", "0 rows, not 3"):
        with pytest.raises(ValueError, match=text):
            list(stream)


def test_the_source_runs_in_the_callers_precision():
    def source():
        for _ in range(2):
            assert jax.numpy.result_type(float) == np.float32
            yield [1.0, 3.0]

    assert ef.fit(NORMAL, ef.Chunks(source)).params["variance"] == 1


@pytest.mark.parametrize("piece", [1, 8])
def test_the_sample_is_uniform_whatever_the_chunks(piece):
    samples = [pieces.Reservoir(1024, piece=piece) for _ in range(2)]
    for sample, parts in zip(samples, (1, 37), strict=True):
        for part in np.array_split(np.arange(100_000), parts):
            sample.add(part)
    np.testing.assert_array_equal(samples[0].rows, samples[1].rows)
    assert stats.kstest(samples[0].rows[::piece] / 100_000, "uniform").pvalue > 0.01


@pytest.mark.parametrize("wanted", [True, False])
def test_the_bar(monkeypatch, wanted):
    terminal = type("Terminal", (io.StringIO,), {"isatty": lambda _: True})()
    monkeypatch.setattr("sys.stderr", terminal)
    monkeypatch.setattr(progress, "_QUIET", -1)
    ef.fit(NORMAL, ef.Chunks([[1, 2], [3]]), progress=wanted)
    assert ("rows" in terminal.getvalue()) == wanted
