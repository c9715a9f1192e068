"""The cases of `fit` for built-in families of vectors and matrices."""

import numpy as np

import expfam_jax as ef
from tests.stress.hard_fits.case import Case
from tests.stress.hard_fits.continuous import beta, draw_normal, draw_parts, normal
from tests.stress.hard_fits.fits import case, entries, is_resolved, natural, of_counts
from tests.stress.hard_fits.jets import PI, gammaln, log, log1mexp, log1p, log_total

F = ef.families


def draw_plane(d):
    (x, (first, u)), (y, (second, v)), slope = draw_normal(d), draw_normal(d), d.signed(-2, 4)
    y, second = y + slope * x, second + slope * first
    return np.stack([x, y], -1), (first, second, u, slope * u, v + slope**2 * u)


def plane(g, first, second, xx, xy, yy):
    x, y = g.x.transpose(2, 0, 1)
    return normal(x, first, xx) + normal(y, second + xy / xx * (x - first), yy - xy * xy / xx)


def dirichlet(g, *alpha):
    parts = (
        (a - 1) * log(x) - gammaln(a) for a, x in zip(alpha, g.x.transpose(2, 0, 1), strict=True)
    )
    return sum(parts) + gammaln(sum(alpha))


def draw_broken_stick(d):
    x, (first, second, third) = draw_parts(d, 3)
    return x, (first, second, second + third, third)


def broken_stick(g, a0, a1, b0, b1):
    x, y, z = g.x.transpose(2, 0, 1)
    first = beta(-log1p((y + z) / x), -log1p(x / (y + z)), a0, b0) + log1p(x / (y + z))
    return first + beta(-log1p(z / y), -log1p(y / z), a1, b1)


def draw_directions(d):
    direction, length = d.rng.normal(size=(len(d.unit), 1, 3)), d.decades(-2, 5)[..., None]
    x = d.rng.normal(size=(*d.shape, 3)) + length * direction
    eta = (length * (1 + length) * direction)[:, 0].T[..., None]
    return x / np.linalg.norm(x, axis=-1, keepdims=True), list(eta)


def von_mises_fisher(g, *eta):
    x, length = g.x.transpose(2, 0, 1), sum(e * e for e in eta) ** 0.5
    along = sum(e * part for e, part in zip(eta, x / np.sqrt((x * x).sum(0)), strict=True))
    return along - length + log(length / (2 * PI)) - log1mexp(-2 * length)


def draw_wishart(d):
    df, slope, u, v = 1 + d.decades(-0.3, 6), d.signed(-2, 2), d.unit**0.25, d.decades(-2, 2)
    a, c = (np.sqrt(d.rng.chisquare(df - k, d.shape)) for k in (0, 1))
    b = slope * a + d.rng.normal(size=d.shape)
    x = np.stack([u * u * a * a, *[u * v * a * b] * 2, v * v * (b * b + c * c)], -1)
    return x, (df, u * u, u * v * slope, v * v * (1 + slope**2))


def wishart(g, df, xx, xy, yy):
    (a, b, _, c), det = g.x.transpose(2, 0, 1), xx * yy - xy * xy
    gammas = gammaln(df / 2) + gammaln((df - 1) / 2) + np.log(PI) / 2
    trace, own = (yy * a - 2 * xy * b + xx * c) / det, a * c - b * b
    return df / 2 * log(own / (4 * det)) - 1.5 * log(own) - trace / 2 - gammas


def has_sound_rows(g, eps, *found):
    """A determinant keeps few digits if its own row is far nearer singular than their mean."""
    a, b, _, c = g.x.transpose(2, 0, 1)
    rows, pooled = (1 / (1 - f(b) ** 2 / (f(a) * f(c))) for f in (np.copy, g.mean))
    felt = g.mean(rows) * np.sqrt(eps * g.weights.sum(1, keepdims=True))
    return (g.mean(rows) < 4 * pooled) | (felt < 20)


def fit_wishart(g):
    return ef.fit(F.wishart(), g.x.reshape(*g.weights.shape, 2, 2), weights=g.weights)


def draw_spins(d):
    x = d.rng.normal(size=(*d.shape, 3)) + d.rng.normal(size=(len(d.unit), 1, 3)) / 2
    x += (d.decades(-1, 0.3) * d.rng.normal(size=d.shape))[..., None]
    return np.sign(x), [0 * d.unit] * 6


def ising(g, *eta):
    def exponent(x, y, z):
        return sum(e * t for e, t in zip(eta, (x, y, z, x * y, x * z, y * z), strict=True))

    states = 1 - 2 * np.indices((2, 2, 2)).reshape(3, 1, 8)
    return exponent(*g.x.transpose(2, 0, 1)) - log_total(exponent(*states))


CASES = {
    "multivariate_normal": case(
        F.multivariate_normal, draw_plane, plane, entries(0, 1, 2, 3, 5), judged=is_resolved
    ),
    "dirichlet": case(F.dirichlet, lambda d: draw_parts(d, 3), dirichlet),
    "generalized_dirichlet": case(F.generalized_dirichlet, draw_broken_stick, broken_stick),
    "von_mises_fisher": case(
        F.von_mises_fisher, draw_directions, von_mises_fisher, natural, squeezes=0
    ),
    "wishart": Case(
        draw_wishart, wishart, fit_wishart, entries(0, 1, 2, 4), share=0.5, judged=has_sound_rows
    ),
    "ising": of_counts(F.ising, draw_spins, ising, natural, share=0.5),
}
