"""Print a row for each case and dtype. The exit status is 1 if any fit was wrong."""

import argparse
import faulthandler
import math
import sys
from collections import Counter

import jax
import numpy as np

import expfam_jax as ef
from tests.stress import hard_fits
from tests.stress.hard_fits import by_hand, continuous, counts, latent, regressions, summed, vectors
from tests.stress.hard_fits.case import FITS
from tests.stress.hard_fits.judge import BOUNDS, judge

_KINDS = continuous, counts, vectors, summed, by_hand, regressions, latent
CASES = {name: case for kind in _KINDS for name, case in kind.CASES.items()}
_HANG = 600  # seconds for one batch, after which the run ends with a traceback


def _show(verdicts, batch, fits):
    for k in fits:
        kept = verdicts.given.weights[k] > 0
        errors = {kind: float(f"{error[k]:.2g}") for kind, error in verdicts.errors.items()}
        print(f"  batch {batch}, fit {k}: {ef.Status(verdicts.status[k]).name}, {errors}")
        print(f"    {kept.sum()} rows, of weight {verdicts.given.weights[k].sum():g}")
        print(f"    found {verdicts.found[k].astype(float)}, not {verdicts.truth[k].astype(float)}")


def run(name, dtype, batches, seed, show):
    """The counts, and the largest error of a converged estimate."""
    counts, largest = Counter(), 0.0
    for batch in range(batches):
        faulthandler.dump_traceback_later(_HANG, exit=True)
        verdicts = judge(name, CASES[name], dtype, seed, batch)
        plain = verdicts.refused & verdicts.plain
        _show(verdicts, batch, np.r_[np.flatnonzero(verdicts.wrong), np.flatnonzero(plain)][:show])
        counts.update(
            fits=verdicts.judged.sum(), wrong=verdicts.wrong.sum(), plain_but_refused=plain.sum()
        )
        counts.update(ef.Status(status).name for status in verdicts.status[verdicts.judged])
        bound = CASES[name].bound.get(dtype, BOUNDS[dtype].estimate)
        largest = max(largest, verdicts.errors["estimate"].max() * bound)
    jax.clear_caches()
    return counts, largest


def _line(counts):
    return ", ".join(f"{kind} {count:,}" for kind, count in counts.items())


def main():
    parser = argparse.ArgumentParser(description=hard_fits.__doc__)
    parser.add_argument("count", type=int, nargs="?", default=100_000, help="fits, over all cases")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", nargs="*", default=[], help="words of a case's name and dtype")
    parser.add_argument("--show", type=int, default=0, help="failures to print, of each batch")
    options = parser.parse_args()
    if np.finfo(np.longdouble).eps > 1e-18:
        sys.exit("The truth needs long doubles, which this platform lacks.")
    per_share = options.count / len(BOUNDS) / sum(case.share for case in CASES.values())
    totals = Counter()
    for name, case in CASES.items():
        for dtype in BOUNDS:
            if set(options.only) <= {*name.split(), dtype}:
                batches = math.ceil(per_share * case.share / FITS)
                counts, largest = run(name, dtype, batches, options.seed, options.show)
                print(f"{name}, {dtype}: {_line(counts)}; largest error {largest:.1e}", flush=True)
                totals.update(counts)
    print(f"in all: {_line(totals)}")
    sys.exit(bool(totals["wrong"]))


if __name__ == "__main__":
    main()
