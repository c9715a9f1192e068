"""A formula and a data frame as arrays, with every row in its place.

formulaic parses the formula and builds the terms. The variables are evaluated apart from it,
because it would drop the rows with gaps, or code a missing level as the baseline.
"""

import ast
import dataclasses
import functools
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from expfam_jax.core import intake
from expfam_jax.core.labels import unused_name
from expfam_jax.regression.columns import Terms, design_matrix, distinct, require_few_columns
from expfam_jax.regression.variables import Rows, Values, Variable, plain_column, without_gaps

_Design = tuple[Float[np.ndarray, "rows p"], Float[np.ndarray, " rows"] | None]

_ALIAS = re.compile(r"_column_\d+_")
# They would reach across the rows that are left out, and from one group into the next.
_BY_POSITION = re.compile(
    r"\.(shift|diff|pct_change|cum[a-z]+|rolling|expanding|ewm|[bf]fill|interpolate|roll)\("
)
_ON_GAPS = re.compile(r"\.(fillna|isna|isnull|notna|notnull|isnan|nan_to_num)\(")
_WORD = r"[^\W\d][\w.]*"
_PIECE = re.compile(
    rf"""`(?P<ticked>[^`]*)` | \bQ\((?P<quote>["'])(?P<quoted>.*?)(?P=quote)\)
    | "(?:\\.|[^"\\])*" | '(?:\\.|[^'\\])*' | %in%
    | (?<![\w.]) (?!np\.|contr\.) (?P<word>{_WORD}) (?=(?P<called>\(|\s*=(?!=))?)""",
    re.VERBOSE,
)


@dataclasses.dataclass(frozen=True)
class Coding:
    """How a formula's right side turned a frame into columns, to do the same with another."""

    formula: str
    names: tuple[str, ...]
    terms: Terms = dataclasses.field(repr=False)
    offsets: tuple[Variable, ...] = dataclasses.field(repr=False)

    @property
    def has_offset(self) -> bool:
        return bool(self.offsets)

    def design(self, data: Any) -> _Design:
        """X and the offset for new rows, with NaN where a value is missing."""
        frame, variables = _frame(data), distinct(*self.terms, self.offsets)
        rows = np.ones(len(frame), bool)
        table = _table(frame, variables, rows)
        values = {v: v.read(table, rows) for v in variables}
        return design_matrix(self.terms, values, len(rows))[0], _total(self.offsets, values)


class Sides(NamedTuple):
    """The variables of a whole formula."""

    responses: tuple[Variable, ...]
    offsets: tuple[Variable, ...]
    terms: Terms
    bound: bool  # the left side is cbind(...)

    @property
    def predictors(self) -> list[Variable]:
        return distinct(self.offsets, *self.terms)

    @property
    def variables(self) -> list[Variable]:
        return distinct(self.responses, self.predictors)

    def table(self, data: Any, used: Rows) -> dict[Any, Any]:
        """The `used` rows of the columns that they need."""
        return _table(_frame(data), self.variables, used)


class Coded(NamedTuple):
    X: Float[np.ndarray, "rows p"]
    y: Float[np.ndarray, "rows *responses"]
    trials: Float[np.ndarray, " rows"] | None
    offset: Float[np.ndarray, " rows"] | None
    responses: tuple[str, ...]
    levels: tuple[Any, ...] | None  # of a response that is a factor; y holds their positions
    coding: Coding
    gaps: dict[Any, Rows]  # the rows in which each of the frame's columns has no value


class _Names:
    """Aliases for a frame's columns, so that no name in the data is ever parsed or evaluated."""

    def __init__(self, columns: list[Any]) -> None:
        self.columns = columns
        self.aliases: dict[Any, str] = {}
        self.labels = {"1": "1"}

    def alias(self, name: Any) -> str:
        _require(name, self.columns)
        return self.aliases.setdefault(name, f"_column_{len(self.aliases)}_")

    def replace(self, piece: re.Match[str]) -> str:
        if name := piece["ticked"] or piece["quoted"]:
            return self.alias(name)
        word = piece["word"] or ""
        # Dots may belong to the name, as in Sepal.Length, or lead to a method, as in x.clip(0).
        name = word.rpartition(".")[0] if piece["called"] else word
        while name and name not in self.columns:
            name = name.rpartition(".")[0]
        return self.alias(name) + word[len(name) :] if name else piece[0]

    def variable(self, code: str) -> Variable:
        names = {alias: name for name, alias in self.aliases.items()}

        def written(alias: re.Match[str]) -> str:
            name = str(names.get(alias[0], alias[0]))
            return name if alias[0] == code or re.fullmatch(_WORD, name) else f"`{name}`"

        label = _ALIAS.sub(written, code)
        if _BY_POSITION.search(code):
            raise ValueError(f"{label} reads other rows by their order. Make it a column of data.")
        if _ON_GAPS.search(code):
            raise ValueError(f"{label} would never see a row with a gap. Make it a column of data.")
        if code not in names and re.fullmatch(r"[\w.]+", code):
            _require(label, self.columns)
        label = self.labels.setdefault(code, unused_name(label, self.labels.values()))
        return Variable(label, code, tuple((a, names[a]) for a in names if a in code))


def _require(name: Any, columns: list[Any]) -> None:
    if name not in columns:
        raise ValueError(f"data has no column {name!r}. Its columns are {columns}.")


def _frame(data: Any) -> Any:
    if not intake.is_frame(frame := intake.as_table(data)):
        raise TypeError(f"A formula needs data to be a data frame, not {type(data).__name__}.")
    return frame


def _parse(formula: str, names: _Names) -> tuple[list[str], Any]:
    """The expressions on the left side, and formulaic's terms on the right."""
    from formulaic import Formula
    from formulaic.errors import FormulaicError
    from formulaic.parser.algos.tokenize import tokenize

    text = _PIECE.sub(names.replace, formula)
    try:
        tokens = list(tokenize(text))
        signs = [t for t in tokens if t.kind is t.Kind.OPERATOR]
        tilde = next((t.source_start for t in signs if "~" in t.token), 0)
        if not text[:tilde].strip():
            raise ValueError(f"The formula {formula!r} has no left side, as y is in 'y ~ x'.")
        if any("|" in t.token for t in signs):
            raise ValueError(f"The formula {formula!r} has parts joined by '|'. A GLM has one.")
        if any(t.token != "+" for t in signs if t.source_start < tilde):
            raise ValueError("Arithmetic on a formula's left side needs I(...), as in I(a / b).")
        available = names.columns if any(t.token == "." for t in tokens) else []
        others = [a for a in map(names.alias, available) if a not in text[:tilde]]
        parsed: Any = Formula(text, _context={"__formulaic_variables_available__": others})
    except (FormulaicError, SyntaxError) as error:
        cause = str(error).partition("\n")[0]
        raise ValueError(f"The formula {formula!r} cannot be read: {cause}") from None
    return [term.factors[0].expr for term in parsed.lhs], parsed.rhs


def _table(frame: Any, variables: Iterable[Variable], used: Rows) -> dict[Any, Any]:
    names = dict.fromkeys(name for variable in variables for _, name in variable.columns)
    for name in names:
        _require(name, frame.columns)
    return {name: plain_column(frame.get_column(name), used) for name in names}


def _total(parts: Iterable[Variable], values: Mapping[Variable, Values]) -> Any:
    columns = [values[part][0] for part in parts]
    with np.errstate(all="ignore"):
        return sum(columns) if columns else None


def _spread(values: Any, used: Rows) -> Any:
    if values is None or used.all():
        return values
    whole = np.full((len(used), *values.shape[1:]), np.nan)
    whole[used] = values
    return whole


def _finite_rows(table: Mapping[Any, Any], variables: Iterable[Variable], rows: int) -> Rows:
    columns = [table[name] for variable in variables for _, name in variable.columns]
    finite = [np.isfinite(c.to_numpy()) for c in columns if c.dtype == float]
    return without_gaps(
        np.all([np.ones(rows, bool), *finite], axis=0), [c for c in columns if c.dtype != float]
    )


def read_sides(formula: str, data: Any) -> Sides:
    """The formula's variables, which have learned nothing yet."""
    return _read_sides(formula, *_frame(data).columns)


@functools.lru_cache(maxsize=64, typed=True)
def _read_sides(formula: str, *columns: Any) -> Sides:
    """Parsing takes longer than a small fit."""
    names = _Names(list(columns))
    left, right = _parse(formula, names)
    bound = len(left) == 1 and left[0].startswith("cbind(")
    if bound:
        call: Any = ast.parse(left[0], mode="eval").body
        left = [ast.unparse(argument) for argument in call.args]
    responses = tuple(names.variable(code) for code in left)
    terms, offsets = [], []
    for term in right:
        codes = [factor.expr for factor in term.factors]
        if not any(code.startswith("offset(") for code in codes):
            terms.append([c if re.fullmatch(r"[\d.]+", c) else names.variable(c) for c in codes])
        elif len(codes) == 1:
            offsets.append(names.variable(codes[0]))
        else:
            raise ValueError("An offset(...) cannot be part of an interaction.")
    return Sides(responses, tuple(offsets), tuple(map(tuple, terms)), bound)


def learn(
    sides: Sides, table: Mapping[Any, Any], rows: int
) -> tuple[Sides, dict[Variable, Values], Rows] | None:
    """The variables as the complete rows define them, their values, and those rows, if any."""
    responses = sides.responses
    groups = [responses] if sides.bound else [(v,) for v in responses]
    complete, *answered = (_finite_rows(table, part, rows) for part in (sides.predictors, *groups))
    complete &= np.any(answered, axis=0)  # each response is a fit of its own
    if not complete.any():
        return None
    for _ in range(2):  # a transform such as log may spoil more rows
        learned: dict[Variable | str, Variable] = {}
        values = {}
        for variable in sides.variables:
            own = (
                complete & _finite_rows(table, [variable], len(complete))
                if variable in responses
                else complete
            )
            learned[variable], found = variable.learn(table, own if own.any() else complete)
            values[learned[variable]] = found
        derived = [values[learned[v]] for v in sides.predictors if not v.is_column]
        spoiled = complete & np.any([np.isnan(a).any(0) for a in derived], axis=0)
        if not spoiled.any() or (spoiled == complete).all():
            break
        complete = complete & ~spoiled
    left, offsets = (tuple(learned[v] for v in part) for part in (responses, sides.offsets))
    terms = tuple(tuple(learned.get(v, v) for v in term) for term in sides.terms)
    return Sides(left, offsets, terms, sides.bound), values, complete & ~spoiled


def no_complete_row(table: Iterable[Any]) -> ValueError:
    return ValueError(f"No row to be fitted has a value in each of the columns {list(table)}.")


def read_formula(
    formula: str,
    data: Any,
    *,
    used: Rows | None = None,
    known: Sides | None = None,
    predictors: int = 1,
) -> Coded:
    """The arrays of a regression. A missing value gives NaN in the columns that depend on it.

    Unless they are `known`, levels and the state of transforms come from the rows that are `used`
    and have no gap. The rows that are not `used` are never read, and come out as NaN.
    """
    frame = _frame(data)
    used = np.ones(len(frame), bool) if used is None else np.asarray(used, bool)
    if used.shape != (len(frame),):
        raise ValueError(f"data has {len(frame)} rows, but the weights have shape {used.shape}.")
    sides, rows = known or read_sides(formula, frame), int(used.sum())
    table = sides.table(frame, used)
    if known:
        values = {v: v.read(table, np.ones(rows, bool), strict=False) for v in sides.variables}
    elif found := learn(sides, table, rows):
        sides, values, _ = found
    else:
        raise no_complete_row(table)
    require_few_columns(sides.terms, predictors)
    responses, offsets = sides.responses, sides.offsets
    for v in responses + offsets:
        if len(v.fields) > 1 or (v.levels is not None and (v in offsets or len(responses) > 1)):
            raise ValueError(f"{v.label} must be one column of numbers.")

    trials = None
    if sides.bound and len(responses) == 2:
        responses, trials = responses[:1], _total(responses, values)
    y = np.stack([values[v][0] for v in responses], axis=1)
    X, columns = design_matrix(sides.terms, values, rows)
    return Coded(
        X=_spread(X, used),
        y=_spread(y if len(responses) > 1 else y[:, 0], used),
        trials=_spread(trials, used),
        offset=_spread(_total(offsets, values), used),
        responses=tuple(v.label for v in responses),
        levels=responses[0].levels,
        coding=Coding(formula, columns, sides.terms, offsets),
        gaps={name: _spread(c.isna().to_numpy(), used) == 1 for name, c in table.items()},
    )
