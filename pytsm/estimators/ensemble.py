"""The one supervised fit: an ensemble of networks on any encoder, for any task."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from pytsm.data import Visits
from pytsm.data.aliases import SeriesData
from pytsm.data.sequences import Sequences
from pytsm.encoders import Encoder
from pytsm.encoders.base import OwnEncoder
from pytsm.encoders.summary import SummaryLayer
from pytsm.estimators import ridge
from pytsm.estimators.blend import Blend, BlendFit
from pytsm.estimators.explanation import Explainer
from pytsm.estimators.labelled import Examples, Labelled
from pytsm.estimators.member import Member
from pytsm.estimators.merging import steps_to_merge
from pytsm.estimators.options import Count, Fraction
from pytsm.features.batch import Batch
from pytsm.features.row_summaries import RowSummaries, SevenSummaries
from pytsm.features.scaling import Scaling
from pytsm.features.summaries import USUAL_SHAPES, Summaries
from pytsm.features.vocabulary import Vocabulary
from pytsm.training import distributed
from pytsm.training.inputs import ScaledRows
from pytsm.training.loop import History
from pytsm.training.pasts import Pasts
from pytsm.training.side_by_side import side_by_side
from pytsm.training.supervision import Supervision


class Ensemble(Labelled):
    """A subclass defines ``make_task`` and ``_encoder``, and overrides the small hooks it needs.

    ``network_[i]`` is member i, with its ``encoder``, its ``summary`` layer and its ``head``.
    """

    n_members: Count = 4
    head_dropout: Fraction = 0.0

    _AVERAGING: ClassVar[float] = 0.2  # see ``train``

    def _encoder(self) -> Encoder | None:
        """A new encoder; None if the summaries are all that is read."""
        raise NotImplementedError

    def _member_count(self) -> int:
        return self.n_members

    def _summary_layer(self, summaries: int, context: int) -> SummaryLayer | None:
        return None

    def _reads_summaries(self) -> bool:
        return False

    def _has_trees(self) -> bool:
        return False

    def _learn_scaling(self, data: Sequences) -> None:
        """Sets ``scaling_``, ``vocabulary_`` and ``stepwise_``."""
        self.scaling_: Scaling = self._fit_scaling(data)
        self.vocabulary_ = Vocabulary.fit(data) if isinstance(data, Visits) else None
        # Whether attention reads gaps, which lets rows share a past, in place of ages.
        self.stepwise_: bool = Pasts.of(data) is not None

    def _build(self) -> nn.Module:
        context = self.scaling_.static_size + self.scaling_.wait_size
        members = nn.ModuleList()
        for _ in range(self._member_count()):
            encoder, summaries = self._encoder(), self.summaries_
            summary = self._summary_layer(summaries.width, context) if summaries else None
            members.append(Member(encoder, summary, context, self.head_dropout, self.task_))
        return members

    def _coded(self, X: SeriesData) -> SeriesData:
        return self.vocabulary_.apply(X) if self.vocabulary_ else X

    def _inputs(self, X: SeriesData) -> ScaledRows:
        """``X`` as the networks read it."""
        self.check_fitted()
        return self._for_networks(self._scaled(self._coded(X), self.scaling_))

    def _for_networks(self, inputs: ScaledRows) -> ScaledRows:
        encoder, summaries = self.network_[0].encoder, self.summaries_
        if encoder is None or encoder.takes_sparse:
            inputs = inputs.sparse_if_quicker()
        data = inputs.data
        if summaries is not None:
            inputs = replace(inputs, summarize=lambda rows: summaries.for_network(data[rows]))
        if encoder is None or encoder.causal:
            inputs = replace(inputs, pasts=Pasts.of(data))
        return replace(inputs, with_steps=encoder is not None)

    def _learn(self, examples: Examples, held: Examples | None, rng: np.random.Generator) -> None:
        splits = self._splits(examples, rng, self._member_count())
        inputs = self._continue(examples) if hasattr(self, "network_") else self._begin(examples)
        everything = self._supervision(inputs.for_many_passes(), examples)
        if held is None:
            pairs = [(everything.on(training), everything.on(rest)) for training, rest in splits]
        else:
            pairs = [(everything, self._supervision(self._inputs(held.data), held))] * len(splits)

        *member_rngs, blend_rng = rng.spawn(len(pairs) + 1)
        jobs: list[Callable[[], Any]] = [
            partial(self._fit_member, number, *pairs[number], member_rng)
            for number, member_rng in enumerate(member_rngs)
        ]
        blending = None
        self.blend_: Blend | None
        if self.blend_ is not None:
            distinct = pairs if held is None else pairs[:1]
            rows = everything, examples.groups, distinct
            blending = BlendFit(self.blend_, self.task_, *rows, blend_rng, self.learning_rate)
            jobs = [*blending.jobs(), *jobs]
        results = [job() for job in jobs] if self._takes_turns() else side_by_side(jobs)
        self.history_: list[History] = results[-self._member_count() :]
        self.network_.eval()
        if blending is not None:
            self.blend_ = blending.finish(self.network_)

    def _takes_turns(self) -> bool:
        """Whether the members share something: a GPU, other processes, or torch's generator."""
        own_encoder = isinstance(self.network_[0].encoder, OwnEncoder)
        return own_encoder or self._device.type != "cpu" or distributed.world_size() > 1

    def _begin(self, examples: Examples) -> ScaledRows:
        """Learns the preprocessing, and builds new networks that predict the base rates."""
        self._learn_scaling(examples.data)
        unchecked = replace(self.scaling_, profile=None)  # this is the training data itself
        inputs = self._scaled(self._coded(examples.data), unchecked)
        self._learn_summaries(inputs, examples)
        self._try_encoder(inputs)
        start = torch.from_numpy(self.task_.start(examples.targets, examples.weights))
        for member in self._start():
            member.head.bias.data.copy_(start)
        return self._for_networks(inputs)

    def _learn_summaries(self, inputs: ScaledRows, examples: Examples) -> None:
        """Sets ``summaries_``, which the networks read, and a ``blend_`` that is yet to learn."""
        self.summaries_: RowSummaries | SevenSummaries | None = None
        self.blend_ = None
        self.merged_steps_ = 1  # how many steps GRU-D reads as one
        trees = self._has_trees() and bool(self.task_.tree_problems(examples.targets))
        if not (trees or self._reads_summaries()):
            return
        data = inputs.sparse_if_quicker().data
        steps = int(np.median(data.lengths))
        # A network would learn the shapes of a few rows by heart, so a linear model reads those.
        few_rows = len(data) <= ridge.MOST_ROWS
        shapes = ridge.shapes_for(steps) if few_rows else USUAL_SHAPES
        # Shapes describe a whole past, which hardly changes between rows that share one.
        summaries = Summaries.fit(data, most_shapes=0 if Pasts.of(data) else shapes)
        statistics = summaries.with_shapes(0)
        if self._reads_summaries():
            self.summaries_ = RowSummaries.fit(statistics if few_rows else summaries, data)
            self.merged_steps_ = steps_to_merge(data, has_shapes=summaries.shapes > 0)
        if trees or (few_rows and summaries.shapes):
            self.blend_ = Blend(summaries if few_rows else statistics, trees)

    def _try_encoder(self, inputs: ScaledRows) -> None:
        """A hook for what ``_encoder`` can only learn from a real batch."""

    def _continue(self, examples: Examples) -> ScaledRows:
        """For a warm start: new networks with the present weights, on the present preprocessing."""
        self._resume("dropout", "head_dropout")
        return self._inputs(examples.data)

    def _supervision(self, inputs: ScaledRows, examples: Examples) -> Supervision:
        targets = torch.tensor(examples.targets, device=self._device)
        rows = np.arange(len(inputs))
        rows = rows if examples.weights is None else rows[examples.weights > 0]
        supervision = Supervision(inputs, rows, targets, examples.weights)
        if self.summaries_ is None and self.blend_ is None:
            return supervision
        return supervision.thinned(self.task_.strata(examples.targets))

    def _fit_member(
        self, number: int, training: Supervision, validation: Supervision, rng: np.random.Generator
    ) -> History:
        member, inputs = self.network_[number], training.inputs
        summed, summed_validation = (
            part.summed(self.task_.loss) for part in (training, validation)
        )
        # Every row counts the same, whatever the size of the batch that it falls into.
        batch_weight = training.total_weight() / math.ceil(training.units() / self.batch_size)
        held = validation.draw(rng)

        def loss(rows: np.ndarray) -> Tensor:
            batch = inputs.batch(rows)
            return summed(member(batch), batch.rows) / batch_weight

        def validate() -> float:
            outputs = validation.inputs.map(member, held, member.width)
            total = summed_validation(outputs, torch.as_tensor(held, device=outputs.device))
            return float(total) / validation.drawn_weight(held)

        count = f" {number + 1} of {len(self.network_)}" if len(self.network_) > 1 else ""
        return self._train(
            member,
            loss,
            lambda: inputs.shuffled(training.draw(rng), self.batch_size, rng),
            validate if len(held) else None,
            groups=member.groups(self.learning_rate, self.weight_decay),
            description=f"Training{count}",
            seed=None if self._takes_turns() else int(rng.integers(2**31)),
            max_gradient_norm=1.0,
            averaging=self._AVERAGING,
        )

    def _outputs(self, inputs: ScaledRows) -> Tensor:
        """float64 [N, members, outputs] on the CPU: each member's, blended with the trees'."""

        def each_member(batch: Batch) -> Tensor:
            return torch.stack([member(batch) for member in self.network_], 1)

        outputs = inputs.map(each_member, width=self.network_[0].width).cpu().double()
        if self.blend_ is None:
            return outputs
        others = torch.from_numpy(self.blend_.outputs(inputs))
        return self.blend_.network_share * outputs + others[:, None]

    def _predictions(self, X: SeriesData) -> np.ndarray:
        """The mean of the members' predictions."""
        outputs = self._outputs(self._inputs(X))
        return self.task_.predictions(outputs).mean(1).numpy()

    def embed(self, X: SeriesData) -> np.ndarray:
        """The vectors from which the networks predict.

        Args:
            X: Rows like those that ``fit`` took.

        Returns:
            float32 [N, width]: what each member's head reads, one member after another.

        Example:
            >>> vectors = model.embed(panel)
        """

        def each_member(batch: Batch) -> Tensor:
            return torch.cat([member.embed(batch) for member in self.network_], 1)

        return self._inputs(X).map(each_member, width=self.network_[0].width).cpu().numpy()

    def explain(self, X: SeriesData, target: object = None) -> pd.DataFrame:
        """Which measurements raised or lowered each row's prediction.

        Args:
            X: Rows like those that ``fit`` took.
            target: The class, label or target to explain. By default it is the event among two
                classes, the likeliest among more, and the first label or target.

        Returns:
            A table of ``row``, ``id``, ``time``, ``variable``, ``value``, ``importance`` and
            ``target``. It has a line for each measurement, and lines without a time for the static
            features, for variables whose absence mattered, and for the row's ``"(duration)"``.
            ``importance`` is what the line adds to the log-odds, or to the predicted number,
            compared with a typical training value.

        Example:
            >>> model.explain(panel[0]).nlargest(5, "importance")
        """
        return self._explainer(X, target).table()

    def _explainer(self, X: SeriesData, target: object) -> Explainer:
        inputs = replace(self._inputs(X), pasts=None, with_steps=True)
        factors, targets = self.task_.explained(target, self._outputs(inputs).mean(1))
        unchecked = replace(self.scaling_, profile=None)
        unscaled = inputs.data if self.vocabulary_ else unchecked.match(X, **self._leeway())
        parts = self.network_, self.scaling_, self.summaries_, self.blend_
        return Explainer(*parts, inputs, unscaled, factors, targets)
