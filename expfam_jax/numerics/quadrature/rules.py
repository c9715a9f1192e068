"""Rules of 32 nodes on [0, 1], for an integral and for sums of 2ᵏ consecutive terms."""

import functools
from typing import Any, NamedTuple

import numpy as np
from numpy.polynomial import legendre

NODES = 32
FIRST_LEVEL = 10  # a shorter sum has too few integers near its ends to carry the nodes
LAST_LEVEL = 52

# The Euler-Maclaurin series of the midpoint rule, in the odd derivatives.
_MIDPOINT = (-1 / 24, 7 / 5760, -31 / 967680, 127 / 154828800, -73 / 3503554560)


_Table = Any  # Float[Array, "*levels nodes"], in NumPy until it is used


class Rule(NamedTuple):
    nodes: _Table
    weights: _Table
    # The coefficients of the two highest degrees, which vanish where the panel is resolved.
    even: _Table
    odd: _Table


def _rule(nodes: np.ndarray, centred: np.ndarray, means: np.ndarray) -> Rule:
    """The rule that gives each Legendre polynomial of `centred` its mean."""
    values = legendre.legvander(centred, NODES - 1)
    weights = np.linalg.solve(values.T, means)
    root = np.sqrt(weights)[:, None]
    return Rule(nodes, weights, *(root * np.linalg.qr(root * values).Q).T[-2:])


@functools.cache
def lobatto() -> Rule:
    slope = legendre.Legendre.basis(NODES - 1).deriv()
    inner = slope.roots().real
    centred = np.concatenate([[-1], inner - slope(inner) / slope.deriv()(inner), [1]])
    return _rule((centred + 1) / 2, centred, np.eye(NODES)[0])


def _for_sum(length: float) -> Rule:
    """Lobatto's nodes moved to whole numbers, since a term may have no meaning between them."""
    whole = np.round(lobatto().nodes * (length - 1))
    means = np.eye(NODES)[0]
    for k, coefficient in enumerate(_MIDPOINT):
        ends = legendre.legval([-1, 1], legendre.legder(np.eye(NODES), 2 * k + 1, 2 / length))
        means += coefficient * (ends[:, 1] - ends[:, 0]) / length
    return _rule(whole / length, (2 * whole + 1) / length - 1, means)


@functools.cache
def sums() -> Rule:
    """One row for each level from `FIRST_LEVEL` on, after one for 32 terms taken one by one."""
    none = np.zeros(NODES)
    direct = Rule(np.arange(NODES) / NODES, none + 1 / NODES, none, none)
    levels = (_for_sum(2.0**level) for level in range(FIRST_LEVEL, LAST_LEVEL + 1))
    return Rule(*map(np.stack, zip(direct, *levels, strict=True)))
