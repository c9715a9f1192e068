"""What every latent model provides to the driver, and the defaults that most share."""

import dataclasses
import math
from collections import OrderedDict
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree

from expfam_jax.core import calculus
from expfam_jax.core.arrangement import Arrangement, flatten
from expfam_jax.core.broadcasting import Batched, batch_shape, layout_of
from expfam_jax.core.centring import Centring, Frame, Params
from expfam_jax.core.definition import Layout, all_finite
from expfam_jax.core.family import Family
from expfam_jax.core.mode import enter
from expfam_jax.core.status import Status
from expfam_jax.core.tiles import Runs
from expfam_jax.latent import evaluation, members, reading
from expfam_jax.latent.records import At, Rows, Setting, Start, Totals
from expfam_jax.mle.sample import NanPolicy, omits

STATIC = {"static": True}


@dataclasses.dataclass(frozen=True, repr=False)
class Model:
    """A pytree whose leaves are its fixed numbers. All methods but the last handle one fit."""

    family: Family  # of the complete data
    _: dataclasses.KW_ONLY
    k: int = dataclasses.field(default=1, metadata=STATIC)
    event: tuple[int, ...] = dataclasses.field(default=(), metadata=STATIC)  # of that data
    # Some probability may be exactly 0, so that nothing bounds the odds between two states.
    has_zeros: bool = dataclasses.field(default=False, metadata=STATIC)
    # The rows are on several devices, and no sequence runs from one to the next.
    whole_sequences: bool = dataclasses.field(default=False, metadata=STATIC)

    probabilities: ClassVar[tuple[str, ...]] = ()  # the names of the parameters that are such
    restarts: ClassVar[int] = 1
    own_frames: ClassVar[bool] = False
    has_sequences: ClassVar[bool] = False
    has_gaps: ClassVar[bool] = False  # NaN is data, and a row of nothing else is left out
    takes_intervals: ClassVar[bool] = False
    draws_observed: ClassVar[bool] = False  # and not complete data
    flat: ClassVar[Status | None] = None  # the status of a fit whose likelihood ends up flat

    def expect(self, at: At, rows: Rows) -> tuple[Float[Array, ""], Totals]:
        """The log-likelihood less the rows' `base`, and the expected totals."""
        raise NotImplementedError

    def arranged(self, rows: Rows) -> Rows:
        """The rows in a form that `expect` also takes, and would otherwise make at each step."""
        return rows

    def condensed(self, rows: Rows) -> Rows:
        """In NumPy, for a long sample with no bad row: others whose E-step is equal but quicker."""
        return rows

    def start(self, setting: Setting, rows: Rows, key: PRNGKeyArray, index: Array) -> Start:
        """The flat point and the shifts at which restart `index` begins."""
        raise NotImplementedError

    def log_probs(self, at: At, rows: Rows) -> Float[Array, " n"]:
        raise NotImplementedError

    def posteriors(self, at: At, rows: Rows) -> PyTree:
        raise NotImplementedError

    def predictions(self, at: At, rows: Rows) -> PyTree:
        raise TypeError(f"{self!r} has no prediction. Its posterior is the mean of T given a row.")

    def draw(self, at: At, key: PRNGKeyArray, n: int) -> tuple[Array, Array]:
        """Rows, and the member that each came from."""
        return self._draw_from(at, key, jnp.zeros(n, jnp.int32))

    def redraw(self, at: At, key: PRNGKeyArray, rows: Rows) -> Float[Array, "n *event"]:
        """New observed rows in the place of these."""
        return self.draw(at, key, len(rows.x))[0]

    def _draw_from(self, at: At, key: PRNGKeyArray, states: Array) -> tuple[Array, Array]:
        def add_member(x: Array, given: Any) -> tuple[Array, None]:
            index, key, point, frame = given
            definition = self.family.definition.within(frame)
            local = calculus.sample(definition, states.shape, key, self.layout.unravel(point))
            chosen = jnp.expand_dims(states == index, range(1, local.ndim))
            return jnp.where(chosen, frame.shift + frame.scale * local, x), None

        given = jnp.arange(self.k), jax.random.split(key, self.k), at.members, at.frames
        blank = jnp.zeros((len(states), *self.event), at.members.dtype)
        return jax.lax.scan(add_member, blank, given)[0], states

    @property
    def event_ndim(self) -> int:
        """Of an observed row."""
        return self.family.event_ndim

    def for_rows(self, event: tuple[int, ...]) -> "Model":
        return dataclasses.replace(self, event=event)

    def surer(self) -> "Model | None":
        """A slower form of the model, for fits that meet a likelihood which is not finite."""
        return None

    @property
    def layout(self) -> Layout:
        return layout_of(self.family, self.event, "point")

    @property
    def statistic(self) -> Layout:
        return layout_of(self.family, self.event)

    @property
    def simplices(self) -> int:
        return 0

    @property
    def size(self) -> int:
        """Of a flat point: the members' parameters, then the probabilities."""
        return self.k * (self.layout.size + self.simplices)

    @property
    def regroupings(self) -> int:
        """The most rounds of restarts from the best run so far, by a method `regroup`."""
        return 0

    @property
    def is_divisible(self) -> bool:
        """Whether each device can take the E-step on its own rows."""
        return self.whole_sequences if self.has_sequences else not self.has_gaps

    @property
    def row_work(self) -> int:
        return 1

    @property
    def centring(self) -> Centring | None:
        return self.family.definition.centring

    @property
    def ranges(self) -> dict[str, str]:
        own = dict.fromkeys(self.probabilities, "probability")
        return dict(self.family.definition.ranges) | own

    @property
    def requirement(self) -> str:
        """Completes "x must be …"."""
        return str(self.family.support or "a value at which T and h are finite")

    def is_missing(self, x: Array) -> Bool[Array, ""]:
        return jnp.isnan(x).any()

    def is_possible(self, x: Array) -> Bool[Array, ""]:
        definition = self.family.definition
        # In a frame T may be finite where it overflows as the row stands.
        finite = x if definition.centring and definition.support else (x, definition.T(x))
        return definition.contains(x) & all_finite(finite) & jnp.isfinite(self.base(x))

    def places(self, x: Array) -> Float[Array, "places *event"]:
        """Values of the complete data that a row points to, for the frame. Some may be NaN."""
        return x[None]

    def base(self, x: Array) -> Float[Array, ""]:
        return members.base(self.family.definition.full, x)

    def check_init(self, params: Params, ndim: int) -> None:
        """Raise if EM cannot leave these parameters, which have `ndim` batch axes."""

    def shapes(self, named: Params) -> Params:
        """The shapes of `params`, given those of the family's."""
        return named

    def split(self, params: Params) -> tuple[Params, Float[Array, "simplices k"]]:
        """The members' named parameters, and the probabilities."""
        dtype = jax.tree.leaves(params)[0].dtype
        return jax.tree.map(lambda a: a[None], params), jnp.zeros((0, 1), dtype)

    def join(self, named: Params, probabilities: Float[Array, "simplices k"]) -> Params:
        return jax.tree.map(lambda a: a[0], named)

    def params(self, at: At) -> Params:
        definition = self.family.definition

        def of(point: Array, frame: Frame) -> Params:
            named = definition.params(self.layout.unravel(point))
            return named if self.centring is None else definition.carry(named, frame)

        return OrderedDict(self.join(jax.vmap(of)(at.members, at.frames), jnp.exp(at.logs)))

    def order(self, at: At) -> Int[Array, " k"]:
        """That in which the members are published, unless `init` gave one."""
        return jnp.arange(self.k)

    def tidied(self, at: At, order: Int[Array, " k"]) -> At:
        """The same fit in the form in which it is published."""
        return at

    def without_errors(self, params: Params) -> Bool[Array, ""]:
        """Whether the fit is at a point where no standard error exists."""
        return jnp.asarray(False)

    def unidentified(self, rows: Rows) -> dict[str, Array]:
        """Masks of the parameters that the rows cannot speak of."""
        return {}

    def log_likelihood(
        self,
        params: Params,
        x: Any,
        *,
        weights: Any = None,
        lengths: Any = None,
        nan_policy: NanPolicy = "raise",
        data: Any = None,
    ) -> Float[Array, "*batch"]:
        """The log-likelihood of given parameters, which have the form of a result's `params`.

        It is differentiable. A row that is missing or cannot occur makes it NaN.
        """
        with enter(self, params, x, weights) as mode:
            given = reading.read(mode, mode.floats(self), x, weights, lengths, data)
            model = given.model
            model = dataclasses.replace(model, has_zeros=True) if model.has_sequences else model
            named, fixed = (
                reading.read_params(mode, model, params, "params"),
                Batched.scalars(model),
            )
            batch = batch_shape(*given.rows.shapes(), *named.shapes(), *fixed.shapes())
            arrangement = Arrangement(Runs(np.array([given.length])), given.length, given.labels)
            rows = reading.keep(mode, given, arrangement, batch)
            per_fit = fixed.with_axes(len(batch)), named.with_axes(len(batch))
            per_fit += (reading.allowed(mode, model, named, len(batch)),)  # type: ignore[assignment]
            table = arrangement.table(mode, rows, batch, math.prod(model.event))
            kernel = evaluation.kernel(evaluation.log_likelihood, (omits(nan_policy),), model)
            found = evaluation.padded(table).map(kernel, flatten(mode, per_fit, batch))[0]
            return mode.output(found.reshape(batch))
