"""The limits of a separated fit's predictors at new rows.

A predictor stays finite unless it moves along the directions that the fit left unidentified. If it
does, it goes to an infinity only if every direction that improves the escaped rows takes it there.
"""

import itertools

import jax
import numpy as np
from jaxtyping import Float, Int

from expfam_jax.core.batching import next_power
from expfam_jax.core.runs import Table
from expfam_jax.regression.separation import UNDETERMINED, signs_in_cone
from expfam_jax.regression.solution import Solution

_Vectors = Float[np.ndarray, "m span"]

_AT_ONCE = 256


def _unique_rows(rows: _Vectors) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """`np.unique` with both indices, for entries of at most 1 that agree to rounding."""
    keys = np.ascontiguousarray((rows * np.finfo(rows.dtype).eps ** -0.7).round() + 0.0)
    keys = keys.view(f"V{keys.itemsize * keys.shape[1]}")[:, 0]
    return np.unique(keys, return_index=True, return_inverse=True)


def distinct(vectors: _Vectors) -> tuple[_Vectors, Int[np.ndarray, " m"]]:
    """A unit vector for each direction, and which each is. Entries under 1 are rounding."""
    vectors = np.where(np.abs(vectors) > 1, vectors, 0)
    units = vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1)
    _, first, which = _unique_rows(units)
    return units[first], which


def signs_along(escaped: _Vectors, functions: _Vectors) -> Int[np.ndarray, " m"]:
    """Most point along an escaped row, or nowhere, and need no linear program."""
    units, which = distinct(np.concatenate([escaped, -escaped, functions]))
    along, against, which = np.split(which, [len(escaped), 2 * len(escaped)])
    signs = np.zeros(len(units), np.int8)
    signs[along], signs[against] = 1, -1
    [left] = np.nonzero((signs == 0) & units.any(1))
    cone = units[np.unique(along)]
    for start in range(0, len(left), _AT_ONCE):
        part, wide = left[start : start + _AT_ONCE], (0, -units.shape[1] % 8)
        rows = np.pad(cone, [(0, next_power(4, max(len(cone), 64)) - len(cone)), wide])
        found = signs_in_cone(rows, np.pad(units[part], [(0, _AT_ONCE - len(part)), wide]))
        signs[part] = np.asarray(found)[: len(part)]
    return signs[which]


def _of_one(
    span: Float[np.ndarray, "predictors p span"],
    x: Float[np.ndarray, "n p"],
    limit: Int[np.ndarray, "n outcomes"],
    new: Float[np.ndarray, "m p"],
) -> Int[np.ndarray, "m outcomes"]:
    """One predictor is the log odds of a second class against a first."""
    lost = limit != 0 if limit.shape[1] > 1 else np.concatenate([limit > 0, limit < 0], axis=1)
    x, lost = x[lost.any(1)], lost[lost.any(1)]
    # Classes that move alike are taken as one.
    span = np.concatenate([np.zeros_like(span[:1]), span])
    moves = (x @ span).reshape(len(span), -1)
    _, unlike, alike = _unique_rows(moves / max(np.abs(moves).max(initial=0), 1))
    span, logits, (row, loser) = span[unlike], x @ span[unlike], np.nonzero(lost[:, unlike])
    escaped = logits[alike[lost.argmin(1)][row], row] - logits[loser, row]
    logits, pairs = new @ span, list(itertools.combinations(range(len(span)), 2))
    signs = [signs_along(escaped, logits[second] - logits[first]) for first, second in pairs]
    # A class is lost if any other leaves it behind, and the rest must keep their distances.
    behind, unsure = np.zeros((len(span), len(new)), bool), np.zeros(len(new), bool)
    for (first, second), sign in zip(pairs, signs, strict=True):
        behind[first] |= sign == 1
        behind[second] |= sign == -1
    for (first, second), sign in zip(pairs, signs, strict=True):
        unsure |= (sign == UNDETERMINED) & ~behind[first] & ~behind[second]
    found = behind[alike].T.astype(np.int8)
    found = -found if limit.shape[1] > 1 else found[:, :1] - found[:, 1:]
    return np.where(unsure[:, None], UNDETERMINED, found)


def at_new_rows(
    fitted: Table, solution: Solution, new: Table, owner: Int[np.ndarray, " fits"]
) -> Int[np.ndarray, "lanes rows outcomes"]:
    """`owner` is the fit that each of the `new` table's is of."""
    s, (x, limit, new_x) = jax.tree.map(
        np.asarray, (solution, (fitted.rows.x, fitted.rows.limit, new.rows.x))
    )
    found = np.zeros((new.lanes, new.sizes.sum(), limit.shape[-1]), np.int8)
    held = s.kept & ~s.free & np.isfinite(s.point)
    for entry in np.flatnonzero(held.any(1)[owner]).tolist():
        fit, (lane, rows) = owner[entry], new.rows_at(entry)
        span = s.root[fit][:, held[fit]].reshape(-1, x.shape[-1], held[fit].sum())
        old_lane, old_rows = fitted.rows_at(fit)
        training = (a[old_lane * (len(a) > 1), old_rows] for a in (x, limit))
        wanted = np.nan_to_num(new_x[lane * (len(new_x) > 1), rows], posinf=0, neginf=0)
        found[lane, rows] = _of_one(span, *training, wanted)  # type: ignore[call-arg]
    return found
