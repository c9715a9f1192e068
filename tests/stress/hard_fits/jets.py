"""Long doubles that carry two derivatives, so that a textbook log-density is all a case needs.

Values are shaped (fits, rows) or (fits, 1), and the axes of parameters come first. Every function
here also takes plain arrays.
"""

import functools
import math
from fractions import Fraction

import mpmath as mp
import numpy as np
from scipy import special

LONG = np.longdouble
PI = 4 * np.arctan(LONG(1))


def _long(number):
    high = float(number)
    return LONG(high) + LONG(float(number - type(number)(high)))


_BERNOULLI = [_long(Fraction(*mp.bernfrac(2 * k))) for k in range(1, 11)]  # B₂, B₄, …
_FAR = 14  # from where the asymptotic series reach a long double's precision


class Jet:
    __array_ufunc__ = None  # so that an array on the left defers to the methods here

    def __init__(self, value, slope, curvature):
        self.value, self.slope, self.curvature = value, slope, curvature

    @classmethod
    def variables(cls, point):
        """One for each column of (fits, parameters)."""
        eye = np.eye(point.shape[1], dtype=LONG)[..., None, None]
        return [cls(v[:, None], unit, 0 * eye) for v, unit in zip(point.T, eye, strict=True)]

    def map(self, linear):
        return Jet(linear(self.value), linear(self.slope), linear(self.curvature))

    def chain(self, value, first, second):
        outer = (second * self.slope)[:, None] * self.slope
        return Jet(value, first * self.slope, first * self.curvature + outer)

    def __add__(self, other):
        if not isinstance(other, Jet):
            return Jet(self.value + other, self.slope, self.curvature)
        curvature = self.curvature + other.curvature
        return Jet(self.value + other.value, self.slope + other.slope, curvature)

    def __mul__(self, other):
        if not isinstance(other, Jet):
            return self.map(lambda part: part * other)
        cross = self.slope[:, None] * other.slope
        return Jet(
            self.value * other.value,
            self.slope * other.value + self.value * other.slope,
            self.curvature * other.value
            + self.value * other.curvature
            + cross
            + cross.swapaxes(0, 1),
        )

    def __pow__(self, power):
        v, power = self.value, LONG(power)
        lowest = v ** (power - 2)
        return self.chain(lowest * v * v, power * lowest * v, power * (power - 1) * lowest)

    def __neg__(self):
        return self.map(np.negative)

    def __sub__(self, other):
        return self + -other

    def __rsub__(self, other):
        return -self + other

    def __truediv__(self, other):
        return self * (LONG(1) / other)

    def __rtruediv__(self, other):
        inverse = 1 / self.value
        return self.chain(inverse, -inverse * inverse, 2 * inverse * inverse * inverse) * other

    __radd__, __rmul__ = __add__, __mul__


def value_of(x):
    return x.value if isinstance(x, Jet) else np.asarray(x, LONG)


def total(x):
    """The sum over the last axis, which is kept."""
    shape = value_of(x).shape

    def add(part):
        return np.broadcast_to(part, part.shape[:-2] + shape).sum(-1, keepdims=True)

    return x.map(add) if isinstance(x, Jet) else add(x)


def where(condition, a, b):
    if not (isinstance(a, Jet) or isinstance(b, Jet)):
        return np.where(condition, a, b)
    a, b = (vars(x if isinstance(x, Jet) else Jet(x, 0, 0)).values() for x in (a, b))
    return Jet(*(np.where(condition, *pair) for pair in zip(a, b, strict=True)))


def _primitive(expansion):
    """From a function that gives its value and two derivatives."""

    @functools.wraps(expansion)
    def function(x):
        found = expansion(value_of(x))
        return x.chain(*found) if isinstance(x, Jet) else found[0]

    return function


exp = _primitive(lambda x: [np.exp(x)] * 3)
expm1 = _primitive(lambda x: [np.expm1(x), *[np.exp(x)] * 2])
log = _primitive(lambda x: (np.log(x), 1 / x, -1 / x / x))
log1p = _primitive(lambda x: (np.log1p(x), 1 / (1 + x), -1 / (1 + x) ** 2))
sin = _primitive(lambda x: (np.sin(x), np.cos(x), -np.sin(x)))


@_primitive
def softplus(x):
    small = np.exp(-np.abs(x))
    slope = np.where(x > 0, 1, small) / (1 + small)
    return np.maximum(x, 0) + np.log1p(small), slope, small / (1 + small) ** 2


@_primitive
def log1mexp(x):
    slope = -1 / np.expm1(-x)
    return np.where(x < -1, np.log1p(-np.exp(x)), np.log(-np.expm1(x))), slope, slope * (1 - slope)


@_primitive
def gammaln(x):
    """NaN unless x is positive."""
    z = np.where(x > 0, x, np.nan)
    product, first, second = 1, 0, 0
    for _ in range(_FAR):
        inverse = np.where(z < _FAR, 1 / z, 0)
        product, z = product * np.where(z < _FAR, z, 1), z + (z < _FAR)
        first, second = first - inverse, second + inverse * inverse
    value = (z - 0.5) * np.log(z) - z + np.log(2 * PI) / 2 - np.log(product)
    first, second, power = first + np.log(z) - 0.5 / z, second + (1 + 0.5 / z) / z, 1 / z
    for k, number in enumerate(_BERNOULLI, 1):
        value, power = value + number / (2 * k * (2 * k - 1)) * power, power / z
        first, power = first - number / (2 * k) * power, power / z
        second = second + number * power
    return value, first, second


@_primitive
def log_ndtr(x):
    """SciPy's, and so only to double precision."""
    double = x.astype(float)
    slope = np.sqrt(2 / PI) / special.erfcx(-double / 2**0.5)
    return special.log_ndtr(double).astype(LONG), slope, -slope * (slope + x)


@_primitive
def log_i0e(x):
    """log I₀(x) − x, from mpmath."""

    def one(x):
        if not 0 < x < 1e30:
            return [np.nan] * 3
        with mp.workdps(60):
            x = mp.mpf(float(x)) + float(x - float(x))
            i0 = mp.besseli(0, x)
            ratio = mp.besseli(1, x) / i0
            return list(map(_long, (mp.log(i0) - x, ratio - 1, 1 - ratio / x - ratio**2)))

    return np.array([one(v) for v in x.ravel()], LONG).T.reshape(3, *x.shape)


def betaln(a, b):
    """Where one shape is huge two of the terms cancel, and Stirling's series takes their place."""
    first = value_of(a) > value_of(b)
    big, small = where(first, a, b), where(first, b, a)
    both = big + small
    series = small - small * log(both) - (big - 0.5) * log1p(small / big) + small / big / both / 12
    return gammaln(small) + where(value_of(big) > 1e6, series, gammaln(big) - gammaln(both))


def logaddexp(a, b):
    first = value_of(a) > value_of(b)
    larger, smaller = where(first, a, b), where(first, b, a)
    return larger + softplus(smaller - larger)


def log_total(logs):
    top = value_of(logs).max(-1, keepdims=True)
    return top + log(total(exp(logs - top)))


def log_zeta(s):
    """By the Euler-Maclaurin formula."""
    n = LONG(2 * _FAR)
    head = total(exp(-s * np.log(np.arange(2, n)[None])))
    tail, rising = n / (s - 1) + 0.5, s / n
    for k, number in enumerate(_BERNOULLI, 1):
        tail += rising * (number / math.factorial(2 * k))
        rising *= (s + (2 * k - 1)) * (s + 2 * k) / n**2
    return where(value_of(s) > 1, log1p(head + tail * exp(-s * np.log(n))), np.nan)


_NODES, _WEIGHTS = (np.asarray(part, LONG) for part in special.roots_legendre(240))
# Drawn towards the ends, where a convex exponent has a spike.
_NODES, _WEIGHTS = np.sin(PI / 2 * _NODES), _WEIGHTS * PI / 2 * np.cos(PI / 2 * _NODES)


def log_integral(exponent, scale, low, high):
    """Of exp(exponent(u)) from low ≤ 0 to high ≥ 0, for mass that lies within `scale`s of 0."""
    sides = []
    for sign, end in ((-1, low), (1, high)):
        ladder = sign * np.minimum(scale * 2 ** np.arange(-4, 24, LONG(0.25)), sign * end)
        logs = value_of(exponent(ladder))
        has_mass = logs > logs.max(-1, keepdims=True) - 50
        beyond = ladder.shape[1] - has_mass[:, ::-1].argmax(1)[:, None]
        half = np.take_along_axis(np.c_[ladder, end + 0 * scale], beyond, 1) / 2
        weights = np.log(np.abs(half) * _WEIGHTS + 1e-300 * scale)
        sides.append(log_total(exponent(half * (1 + _NODES)) + weights))
    return logaddexp(*sides)
