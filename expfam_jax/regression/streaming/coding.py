"""A formula over chunks, coded as the whole table would be."""

import ast
from collections.abc import Iterable
from typing import Any

import numpy as np

from expfam_jax.regression.formula import Sides, learn, no_complete_row, read_sides
from expfam_jax.regression.reading import fitted_rows
from expfam_jax.regression.variables import Variable

_Chunk = tuple[Any, dict[str, Any]]  # a frame, and the per-row arguments beside the formula

# Calls whose value in a row depends on that row alone; so do NumPy's ufuncs.
_BY_ROW = {
    *("C", "factor", "I", "offset", "sqrt", "log", "log2", "log10", "exp", "exp2"),
    *("Treatment", "Sum", "Helmert", "Diff", "Poly"),
    *("abs", "astype", "between", "clip", "fillna", "isin", "isna", "map", "notna", "round"),
    *("where", "list", "range"),
}
_BY_ROW_GIVEN = {"bs": {"knots", "lower_bound", "upper_bound"}, "poly": {"raw"}}


def _is_by_row(node: ast.AST) -> bool:
    if isinstance(node, ast.Subscript):
        return ast.unparse(node.value).endswith(".str")
    if isinstance(node, ast.Attribute):
        return node.attr not in ("size", "shape", "index", "codes")
    if not isinstance(node, ast.Call):
        return not isinstance(node, ast.MatMult | ast.comprehension)
    owner, _, name = ast.unparse(node.func).rpartition(".")
    if owner == "contr" or owner.endswith((".dt", ".str")):
        return True
    if name in _BY_ROW_GIVEN:
        given = {k.arg for k in node.keywords if ast.unparse(k.value) not in ("None", "False")}
        return _BY_ROW_GIVEN[name] <= given
    return name in _BY_ROW or isinstance(getattr(np, name, None), np.ufunc)


def _require_by_row(variable: Variable) -> None:
    if not all(map(_is_by_row, ast.walk(ast.parse(variable.code, mode="eval")))):
        raise ValueError(
            f"{variable.label} may depend on other rows than its own, which a chunk does not "
            "hold. Write its numbers in, as in I(x - 3.5) or bs(x, knots=[1, 2], lower_bound=0, "
            "upper_bound=3), or make the column in the source of chunks."
        )


def _read(sides: Sides, chunk: _Chunk, omit: bool) -> tuple[dict[Any, Any], Any]:
    """The columns that the formula needs, and what it learns from them."""
    frame, beside = chunk
    used = fitted_rows(beside, len(frame), omit)
    table = sides.table(frame, used)
    return table, learn(sides, table, int(used.sum()))


def learn_sides(formula: str, first: _Chunk, chunks: Iterable[_Chunk], omit: bool) -> Sides:
    """From a small table that holds the first complete row of each level of each factor."""
    import pandas as pd

    sides = read_sides(formula, first[0])
    for variable in sides.variables:
        _require_by_row(variable)
    table, found = _read(sides, first, omit)
    if found and all(v.levels is None for v in found[0].variables):
        return found[0]

    witnesses: list[Any] = []
    seen: set[tuple[str, Any]] = set()
    is_factor: dict[str, bool] = {}
    for chunk in chunks:
        table, found = _read(sides, chunk, omit)
        if found is None or not found[2].any():
            continue
        own, values, complete = found
        rows = [] if witnesses else [complete.argmax()]
        for v in own.variables:
            if is_factor.setdefault(v.label, v.levels is not None) != (v.levels is not None):
                raise TypeError(f"{v.label} holds numbers in one chunk, and levels in another.")
            if v.levels is not None:
                codes, where = np.unique(
                    np.where(complete, values[v][0], np.nan), return_index=True
                )
                firsts = zip(codes[~np.isnan(codes)].astype(int), where, strict=False)
                levels = {(v.label, v.levels[code]): row for code, row in firsts}
                rows += [row for level, row in levels.items() if level not in seen]
                seen.update(levels)
        if rows:
            witnesses.append(
                pd.DataFrame({k: column.iloc[rows].array for k, column in table.items()})
            )
    if not witnesses:
        raise no_complete_row(table)
    return _read(sides, (pd.concat(witnesses, ignore_index=True), {}), omit)[1][0]
