"""The result of `em`."""

import dataclasses
import functools
import math
import operator
from collections import OrderedDict
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from expfam_jax.core import intake
from expfam_jax.core.arrangement import Arrangement, flatten
from expfam_jax.core.blocks import each
from expfam_jax.core.broadcasting import reshape_batch
from expfam_jax.core.centring import Params
from expfam_jax.core.definition import MAX_DENSE
from expfam_jax.core.labels import Labels
from expfam_jax.core.mode import Mode, enter
from expfam_jax.core.padding import padded_length
from expfam_jax.core.runs import take
from expfam_jax.latent import evaluation, information, reading, windows
from expfam_jax.latent.history import History
from expfam_jax.latent.information import Information
from expfam_jax.latent.kernels import Solution
from expfam_jax.latent.model import STATIC, Model
from expfam_jax.latent.passes import StreamPasses
from expfam_jax.latent.records import At, Rows, Setting
from expfam_jax.mle import uncertainty
from expfam_jax.mle.result import NamedResult, normal_quantile
from expfam_jax.numerics import backend
from expfam_jax.numerics.draws import key_data


@functools.partial(jax.jit, static_argnums=(0, 1))
def _draw(n: int, fits: int, model: Model, at: At, seed: Array) -> Any:
    keys = jax.random.split(jax.random.wrap_key_data(seed), fits)
    return each(lambda model, at, key: model.draw(at, key, n), model, at, keys)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _intervals(ranges: Any, ndim: int, params: Params, errors: Params, z: Array) -> Params:
    function = functools.partial(uncertainty.intervals_by_kind, dict(ranges), z=z)
    for _ in range(ndim):
        function = jax.vmap(function)
    return function(params, errors)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class EMResult(NamedResult):
    """A batch of fits. Every field leads with the batch's axes.

    It keeps a copy of the rows, or their stream, for the information, which is computed on demand.
    """

    model: Model
    _solution: Solution
    _setting: Setting
    _source: Rows | StreamPasses
    _history: History | None
    _arrangement: Arrangement = dataclasses.field(metadata=STATIC)
    _omit: bool = dataclasses.field(metadata=STATIC)
    _accelerated: bool = dataclasses.field(default=True, metadata=STATIC)
    _checksum: int | None = dataclasses.field(default=None, metadata=STATIC)  # of rows on loan

    @property
    def _rows(self) -> Rows:
        if isinstance(self._source, StreamPasses):
            return self._source.whole()
        x, is_lent = self._source.x, self._checksum is not None
        if is_lent and isinstance(x, np.ndarray) and reading.checksum(x) != self._checksum:
            raise ValueError(
                "This needs the rows that were fitted, but x has changed since, and was too large "
                "to copy. Read stderr before changing x, and it is kept."
            )
        return self._source

    @property
    def _labels(self) -> Labels:
        return self._arrangement.labels

    @property
    def _title(self) -> str:
        return repr(self.model)

    @property
    def status(self) -> Int[Array, "*batch"]:
        """How each fit ended, as values of `Status`."""
        return self._solution.status

    @property
    def n_iter(self) -> Int[Array, "*batch"]:
        """The E-steps of all the restarts together."""
        return self._solution.n_iter

    @property
    def n(self) -> Float[Array, "*batch"]:
        """The sum of the weights of the rows that were used."""
        return self._setting.n

    @property
    def df(self) -> Int[Array, "*batch"]:
        """The number of free parameters. One held at 0 by `init` does not count."""
        return self._solution.df

    @property
    def params(self) -> Params:
        return dict(self._solution.params)

    @property
    def log_likelihood(self) -> Float[Array, "*batch"]:
        """Of the observed data alone, also where there is a prior."""
        return self._solution.log_likelihood

    @property
    def history(self) -> History:
        if self._history is None:
            raise AttributeError("No history was recorded. Pass history=True to em.")
        return self._history._replace(params=dict(self._history.params))

    def _compute_information(self, mode: Mode) -> Information:
        batch, model, s = self.status.shape, self.model, self._solution
        if (size := model.size) > MAX_DENSE:
            raise ValueError(
                f"The information is dense, so it is limited to {MAX_DENSE:,} parameters; the "
                f"model has {size:,}."
            )
        if isinstance(self._source, StreamPasses):
            return self._source.information(self._setting, s.at, s.params)
        if windows.suit(mode, model, batch, self._arrangement.length) and not model.has_sequences:
            passes = windows.Windows(mode, model, self._omit, mode.floats(self._rows))
            return passes.information(self._setting, s.at, s.params)
        table = self._arrangement.table(mode, self._rows, batch, math.prod(model.event))
        static = self._omit, mode.on_host
        kernel = evaluation.kernel(information.information, static, model, min(size, 32))
        per_fit = flatten(mode, (model, self._setting, s.at, s.params), batch)
        return reshape_batch(evaluation.padded(table).map(kernel, per_fit)[0], 1, batch)

    @property
    def _information(self) -> Information:
        return self._on_first_use(EMResult._compute_information)

    @property
    def stderr(self) -> Params:
        """Of `params`, from the observed information; NaN for one that has none."""
        return dict(self._information.stderr)

    @property
    def rate(self) -> Float[Array, "*batch"]:
        """The factor by which a plain EM step shrinks the error, near the maximum."""
        return self._information.rate

    @property
    def complete_information(self) -> Float[Array, "*batch d d"]:
        """About each member's η or θ, then each probability's log odds against the last."""
        return self._information.complete

    @property
    def missing_information(self) -> Float[Array, "*batch d d"]:
        """In the same coordinates. The observed information is the complete less this."""
        return self._information.missing

    def confint(self, level: float = 0.95, *, scale: str = "range") -> Params:
        """Wald intervals for `params`, with the two ends on a last axis, made as for `fit`."""
        ranges = tuple(self.model.ranges.items()) if self._in_range(scale) else ()
        with enter(self) as mode:
            z, errors = mode.dtype.type(normal_quantile(level)), OrderedDict(self.stderr)
            return dict(
                mode.output(_intervals(ranges, self.status.ndim, self._solution.params, errors, z))
            )

    def _at_rows(self, name: str, x: Any, groups: Any, lengths: Any, data: Any) -> Any:
        with enter(self, x) as mode:
            fitted = jax.tree.map(
                lambda a: mode.floats(a), (self.model, self._solution.at, self._setting.typical)
            )
            given = reading.read(mode, fitted[0], x, None, lengths, data, self._labels)
            batch, shape = self.status.shape, given.rows.tree.x.shape
            event, wanted = (
                shape[len(shape) - self.model.event_ndim :],
                fitted[2].shape[len(batch) :],
            )
            if event != wanted:
                raise ValueError(f"The fit is of observations of shape {wanted}, not {event}.")
            groups = intake.column(data, groups)
            arrangement, wide, owner = self._arrangement.route(
                batch, given.rows, given.length, groups
            )
            rows = reading.keep(mode, given, arrangement, wide)
            table = arrangement.table(mode, rows, wide, math.prod(event))
            is_chain = given.model.has_sequences
            is_long = mode.on_host and len(table.sizes) == 1 and given.length > windows.LONG
            trim = is_long and is_chain and backend.current().is_host
            kernel = evaluation.kernel(evaluation.by_row, (name, trim), given.model)
            kernel = kernel._replace(by_row=not is_chain)
            if is_long:
                length = padded_length(given.length, rows.x.size)
                table = table._replace(small=False, padded=length)
            found = table.map(kernel, take(flatten(mode, fitted, batch), owner))[1]
            return mode.output(jax.tree.map(lambda a: arrangement.in_users_order(a, wide), found))

    def log_prob(self, x: Any, *, groups: Any = None, lengths: Any = None, data: Any = None) -> Any:
        """The log-density of each new row; in a sequence, given the rows before it.

        With `groups`, each row goes to the fit of its own label. Without, every fit gets every row.
        """
        return self._at_rows("log_probs", x, groups, lengths, data)

    def posterior(
        self, x: Any, *, groups: Any = None, lengths: Any = None, data: Any = None
    ) -> Any:
        """For each row, the probability of each member or state.

        For `missing_normal` it is the filled row, and for other models the mean of T given the row.
        """
        return self._at_rows("posteriors", x, groups, lengths, data)

    def predict(self, x: Any, *, groups: Any = None, lengths: Any = None, data: Any = None) -> Any:
        """Each row's likeliest member, or the Viterbi path; −1 where there is none.

        For `missing_normal` it is the filled row, and for `exponential_sum` the two expected parts.
        """
        return self._at_rows("predictions", x, groups, lengths, data)

    def sample(self, key: PRNGKeyArray | int, n: int, *, latent: bool = False) -> Any:
        """n rows for each fit; with `latent`, also their members, states or two parts.

        A censored model, `missing_normal` and a `LatentModel` give complete data.
        """
        with enter(self, key) as mode:
            batch = self.status.shape
            fitted = flatten(mode, mode.floats((self.model, self._solution.at)), batch)
            found = _draw(operator.index(n), math.prod(batch), *fitted, key_data(key))
            x, hidden = mode.output(reshape_batch(found, 1, batch))
            x = x[..., 0] + 1j * x[..., 1] if self.model.family.definition.is_complex else x
            return (x, hidden) if latent else x

    def _part(self, key: Any) -> "EMResult":
        per_fit = self.model, self._solution, self._setting, self._history
        arrangement, rows, (*parts, history) = self._arrangement.part(
            key, self.status.shape, self._source, per_fit
        )
        static = arrangement, self._omit, self._accelerated, self._checksum
        return EMResult(*parts, rows, history, *static)  # type: ignore[call-arg]
