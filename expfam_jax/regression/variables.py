"""One variable of a formula, such as `log(x)` or `C(g)`: its values, and what it learned."""

import contextlib
import copy
import dataclasses
import functools
import itertools
import json
import reprlib
from collections import UserString
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from expfam_jax.core.labels import label_columns

Rows = Bool[np.ndarray, " rows"]
Values = Float[np.ndarray, "fields rows"]  # a factor has one field, its codes

_NUMBERS = {"decimal", "empty", "floating", "integer", "mixed-integer-float"}
# `lag` would reach across the rows that are left out, and formulaic's `exp10` is x¹⁰.
_TRANSFORMS_LEFT_OUT = {"exp10", "hashed", "lag", "Q"}


def plain_column(series: Any, used: Rows) -> Any:
    """The used rows of a narwhals series, as a pandas one that is the same for every library."""
    import narwhals as nw
    import pandas as pd

    if series.implementation.is_pandas():
        column = series.to_native().reset_index(drop=True)
    elif series.dtype in (nw.String, nw.Categorical, nw.Enum):
        [text] = label_columns(series, len(series)).values()
        order = series.dtype.categories if series.dtype == nw.Enum else sorted(text.categories)
        column = pd.Series(text.set_categories(order))
    else:
        column = pd.Series(series.to_numpy())
        if zone := getattr(series.dtype, "time_zone", None):
            column = column.dt.tz_localize("UTC").dt.tz_convert(zone)
    column = (column if used.all() else column[used]).infer_objects()
    kind = pd.api.types.infer_dtype(column.dropna() if column.dtype == object else column)
    if kind in _NUMBERS:  # as floats, since arithmetic on integers wraps around
        return pd.Series(column.to_numpy(float, na_value=np.nan), column.index, copy=False)
    return column.astype({"string": "category", "boolean": "boolean"}.get(kind, column.dtype))


class _Factor(NamedTuple):
    """What `C(...)` gives. formulaic's own would hide its levels, and only warn of others."""

    data: Any
    contrasts: Any = None
    levels: Any = None


def _evaluate(label: str, code: str, columns: Mapping[str, Any], state: dict[int, Any]) -> Any:
    """The value of an expression. Each call of a transform keeps its own entry in `state`."""
    import pandas as pd
    from formulaic.transforms import TRANSFORMS

    calls = itertools.count()

    def with_state(transform: Any, *args: Any, **kwargs: Any) -> Any:
        return transform(*args, _state=state.setdefault(next(calls), {}), **kwargs)

    known = {
        name: functools.partial(with_state, f) if hasattr(f, "__is_stateful_transform__") else f
        for name, f in TRANSFORMS.items()
        if name not in _TRANSFORMS_LEFT_OUT
    }
    known |= {"C": _Factor, "factor": _Factor, "offset": known["I"], "sqrt": np.sqrt}
    try:
        with np.errstate(all="ignore"):  # the caller names the row of a NaN
            value = eval(code, {**known, **columns})
    except NameError as error:
        raise ValueError(
            f"data has no column {error.name!r}, nor is it a function that formulas know."
        ) from None
    except Exception as error:
        raise ValueError(f"{label} cannot be evaluated: {error}") from error
    if type(value) in (pd.Series, pd.Categorical, np.ndarray):
        is_factor = pd.api.types.infer_dtype(value) in ("string", "categorical")
        return _Factor(value) if is_factor else value
    return value


def _levels(label: str, factor: _Factor) -> tuple[Any, ...]:
    import pandas as pd

    if factor.levels is not None:
        return tuple(factor.levels)
    found = pd.Series(factor.data).dropna().drop_duplicates().sort_values().tolist()
    if any(isinstance(v, float) and 2**53 <= abs(v) < np.inf for v in found):
        raise ValueError(f"{label} has levels too large to tell apart as numbers. Make them text.")
    return tuple(int(v) if isinstance(v, float) and v.is_integer() else v for v in found)


def _fields(label: str, value: Any) -> dict[Any, Float[np.ndarray, "*rows"]]:
    """The columns of a numeric value. The only column of a vector has the key None."""
    from formulaic.utils.cast import as_columns

    value = value.data if isinstance(value, _Factor) else as_columns(value)
    fields = value if isinstance(value, dict) else {None: value}
    for column in fields.values():
        if (dtype := np.asarray(column).dtype).kind not in "biuf":
            raise TypeError(
                f"{label} must hold numbers, or be a factor in the fit, but it holds "
                f"{np.ravel(column)[0]!r} (type {dtype}). Dates and times need a transform, "
                "such as I(date.dt.year)."
            )
    return {field: np.asarray(column, float) for field, column in fields.items()}


@dataclasses.dataclass(frozen=True)
class Variable:
    """An expression in columns of a frame, with the levels and the state that a fit gave it."""

    label: str
    code: str
    columns: tuple[tuple[str, Any], ...]  # the name in `code`, and that in the frame
    fields: tuple[Any, ...] = (None,)
    levels: tuple[Any, ...] | None = None
    state_text: str = ""  # `state` holds arrays, so this is compared in its place
    state: Any = dataclasses.field(default=None, compare=False)
    contrasts: Any = dataclasses.field(default=None, compare=False)
    metadata: Any = dataclasses.field(default=None, compare=False)

    @property
    def is_column(self) -> bool:
        return self.code.isidentifier()

    @property
    def width(self) -> int:
        return len(self.fields if self.levels is None else self.levels)

    @property
    def spans_intercept(self) -> bool:
        return self.levels is not None or bool(getattr(self.metadata, "spans_intercept", False))

    def _on(self, table: Mapping[Any, Any], rows: Rows, state: dict[int, Any]) -> Any:
        given = {a: table[name] if rows.all() else table[name][rows] for a, name in self.columns}
        return _evaluate(self.label, self.code, given, state)

    def _values(self, value: Any, rows: Rows, strict: bool) -> Values:
        """The value of `rows` as numbers, among NaN for the others."""
        import pandas as pd

        if self.levels is None:
            columns = list(_fields(self.label, value).values())
        else:
            codes, found = pd.Series(
                value.data if isinstance(value, _Factor) else value
            ).factorize()
            place = {level: code for code, level in enumerate(self.levels)}
            if strict and (unseen := [v for v in found.tolist() if v not in place]):
                raise ValueError(
                    f"{self.label} holds the level {unseen[0]!r}, which is not among the "
                    f"model's: {reprlib.repr(self.levels)}."
                )
            columns = [np.array([*(place.get(v, np.nan) for v in found.tolist()), np.nan])[codes]]
        values = np.full((len(columns), len(rows)), np.nan)
        for target, column in zip(values, columns, strict=True):
            target[slice(None) if rows.all() else rows] = column
        return values

    def learn(self, table: Mapping[Any, Any], complete: Rows) -> tuple["Variable", Values]:
        """This variable as the complete rows define it, and its values in all rows."""
        state: dict[int, Any] = {}
        value = self._on(table, complete, state)
        learned: dict[str, Any] = (
            {"levels": _levels(self.label, value), "contrasts": value.contrasts}
            if isinstance(value, _Factor)
            else {
                "fields": tuple(_fields(self.label, value)),
                "metadata": getattr(value, "__formulaic_metadata__", None),
            }
        )
        text = json.dumps(state, default=lambda array: array.tolist())
        variable = dataclasses.replace(self, state=state, state_text=text, **learned)
        values = variable._values(value, complete, strict=True)
        if not complete.all():
            # A gap shows only where it is. But these rows may lie beyond a spline's last knot.
            with contextlib.suppress(ValueError):
                others = variable.read(table, ~complete, strict=False)
                values = np.where(complete, values, others)
        return variable, values

    def read(self, table: Mapping[Any, Any], rows: Rows, strict: bool = True) -> Values:
        """The values in `rows`; NaN elsewhere, and where a column has a gap."""
        rows = without_gaps(rows, [table[name] for _, name in self.columns])
        if not rows.any():
            return np.full((len(self.fields), len(rows)), np.nan)
        return self._values(self._on(table, rows, copy.deepcopy(self.state)), rows, strict)

    def for_formulaic(self, values: Values) -> Any:
        """The values in the form from which formulaic builds terms."""
        import pandas as pd
        from formulaic import FactorValues
        from formulaic.transforms import encode_contrasts

        if (levels := self.levels) is None:
            if self.fields == (None,):
                return values[0]
            return FactorValues(dict(zip(self.fields, values, strict=True)), metadata=self.metadata)
        if len(levels) < 2:
            raise ValueError(f"A factor needs 2 levels or more, but {self.label} has {levels}.")
        codes = np.where(np.isnan(values[0]), -1, values[0]).astype(int)

        def encoder(_: Any, reduced_rank: bool, **unused: Any) -> Any:
            # Each level is coded once and looked up, with a last entry for a missing one.
            each = pd.Series(levels, dtype=object)
            coded = encode_contrasts(
                each, self.contrasts, levels=each, reduced_rank=reduced_rank, output="numpy"
            )
            metadata = coded.__formulaic_metadata__
            pairs = zip(metadata.column_names, np.asarray(coded).T, strict=True)
            # formulaic would drop a column whose key is a `str` that starts with "__".
            columns = {UserString(name): np.append(c, np.nan)[codes] for name, c in pairs}
            return FactorValues(columns, metadata=metadata)

        return FactorValues(codes, kind="categorical", spans_intercept=True, encoder=encoder)


def without_gaps(rows: Rows, columns: Iterable[Any]) -> Rows:
    return functools.reduce(np.logical_and, (c.notna().to_numpy() for c in columns), rows)
