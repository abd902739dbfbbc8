"""The GRU-D layer (Che, Purushotham, Cho, Sontag and Liu, 2018) and the paper's baselines."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence

from pytsm.nn.dropout import dropout_mask
from pytsm.nn.grud_series import Series, Values, as_series, reversed_rows
from pytsm.ops.grud import Inputs, Outputs, run_cell
from pytsm.ops.grud_checks import weight_shapes

_DECAYS = ("decay_x_weight", "decay_x_bias", "decay_h_weight", "decay_h_bias")
# The parameters that each variant has beyond a plain GRU's.
VARIANTS = {
    "decay": ("weight_mh", *_DECAYS),
    "mean": (),
    "forward": (),
    "simple": ("weight_mh", "weight_dh"),
    "simple_no_mask": ("weight_dh",),
    "simple_no_gaps": ("weight_mh",),
}

# A direction's hidden, last, gap and time.
_Start = tuple[Tensor | None, Tensor | None, Tensor | None, Tensor | None]


class GRUDState(NamedTuple):
    """GRU-D's state after each series' last real step. Directions join on the last axis."""

    hidden: Tensor  # [B,H] of the top layer
    last: Tensor  # [B,D] last observed values
    gap: Tensor  # [B,D] time from each last observation to `time`
    time: Tensor  # [B] float64 (NaN before any step) or int64 (its minimum before any step)
    lower: Tensor  # [B,(layers-1)*H] hidden states of the layers below, bottom first


torch.serialization.add_safe_globals([GRUDState])
# Lets torch.export.save write a program that returns a state.
torch.utils._pytree._register_namedtuple(GRUDState, serialized_type_name="pytsm.nn.GRUDState")


class GRUD(nn.Module):
    """A GRU for series with gaps: missing values and the state both decay with elapsed time.

    Args:
        input_size: The number of variables, D.
        hidden_size: The width H of the state, in each direction.
        variant: ``"decay"`` is GRU-D. The paper's baselines have no decay: ``"mean"`` and
            ``"forward"`` fill a gap with the mean or the last value; ``"simple"`` fills with the
            mean and also shows the gates the mask and the gaps, of which ``"simple_no_mask"`` and
            ``"simple_no_gaps"`` leave one out.
        dropout: The rate on everything that enters the gates, with one mask for each sequence.
        num_layers: Layers above the first see no gaps and are plain GRUs. Their parameters end in
            ``_l1``, ``_l2`` and so on.
        bidirectional: Also reads each row from its last step back. Those parameters end in
            ``_reverse``.
        device: Where the parameters are made.
        dtype: The parameters' type.

    The buffer ``mean`` [D] is what missing values decay to. It starts at zero, which suits
    standardised inputs.

    Example:
        >>> x = torch.tensor([[[0.5, torch.nan], [torch.nan, 1.2]]])  # one series of two steps
        >>> output, state = GRUD(2, 16)(x, times=torch.tensor([[0.0, 3.5]]))
    """

    mean: Tensor

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        *,
        variant: str = "decay",
        dropout: float = 0.0,
        num_layers: int = 1,
        bidirectional: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        sizes = {"input_size": input_size, "hidden_size": hidden_size, "num_layers": num_layers}
        for name, size in sizes.items():
            if size < 1:
                raise ValueError(f"{name} must be at least 1, not {size}")
        if variant not in VARIANTS:
            raise ValueError(f"variant must be one of {', '.join(VARIANTS)}, not {variant!r}")
        if not 0 <= dropout < 1:
            raise ValueError(f"dropout must be at least 0 and below 1, not {dropout}")
        self.input_size, self.hidden_size, self.variant = input_size, hidden_size, variant
        self.dropout, self.num_layers, self.bidirectional = dropout, num_layers, bidirectional
        self.output_size = hidden_size * (2 if bidirectional else 1)
        self.register_buffer("mean", torch.zeros(input_size, device=device, dtype=dtype))

        # For each layer and direction, the attribute behind each of the op's weights, if any.
        self._cells: list[list[tuple[str | None, ...]]] = []
        for layer in range(num_layers):
            shapes = weight_shapes(self.output_size if layer else input_size, hidden_size)
            used = ("weight_ih", "weight_hh", "bias", *(() if layer else VARIANTS[variant]))
            self._cells.append([])
            suffix = f"_l{layer}" if layer else ""
            for direction in ("", "_reverse") if bidirectional else ("",):
                names = {name: name + suffix + direction for name in used}
                for name, attribute in names.items():
                    empty = torch.empty(shapes[name], device=device, dtype=dtype)
                    self.register_parameter(attribute, nn.Parameter(empty))
                if not layer:
                    names["mean"] = "mean"
                self._cells[-1].append(tuple(names.get(name) for name in shapes))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Starts as ``nn.GRU`` does, with slow decays, and sets ``mean`` to zero."""
        nn.init.zeros_(self.mean)
        bound = 1 / math.sqrt(self.hidden_size)
        for name, parameter in self.named_parameters():
            # Decay weights start above zero, where the relu would pass no gradient.
            if name.startswith("decay_x_weight"):
                nn.init.uniform_(parameter, 0.01, 0.1)
            elif name.startswith("decay_h_weight"):
                nn.init.uniform_(parameter, 0.0, 0.02 / self.input_size)
            elif name.startswith("decay"):
                nn.init.zeros_(parameter)
            else:
                nn.init.uniform_(parameter, -bound, bound)

    def extra_repr(self) -> str:
        return (
            f"{self.input_size}, {self.hidden_size}, variant={self.variant!r}, "
            f"dropout={self.dropout}, num_layers={self.num_layers}, "
            f"bidirectional={self.bidirectional}"
        )

    def initial_state(self, batch_size: int, time_dtype: torch.dtype = torch.float64) -> GRUDState:
        """The state that ``state=None`` stands for; ``_replace`` its ``hidden`` to learn one."""
        x = self.mean.new_empty(batch_size, 0, self.input_size)
        with torch.no_grad():
            return self.final(x, x.new_empty((batch_size, 0), dtype=time_dtype))

    def forward(
        self,
        x: Values,
        times: Tensor | PackedSequence | None = None,
        lengths: Tensor | Sequence[int] | None = None,
        state: GRUDState | None = None,
        mask: Tensor | PackedSequence | None = None,
    ) -> tuple[Any, GRUDState]:
        """Reads a batch of series.

        Args:
            x: Values [B,T,D], NaN where missing. A ``PackedSequence`` gives a packed output.
                ``SparseValues`` suit many variables of which a step has few.
            times: [B,T] or [T], not decreasing, in any unit. By default steps are 1 apart.
            lengths: [B], the number of real steps in each row. Padding may hold anything.
            state: What an earlier call returned.
            mask: [B,T,D], false or zero where a value is missing whatever ``x`` holds.

        Returns:
            The output [B,T,H], which is zero past each length, and the state to go on from.
        """
        output, state = self._run(as_series(x, times, lengths, mask), state, sequence=True)
        if isinstance(x, PackedSequence):
            order = slice(None) if x.sorted_indices is None else x.sorted_indices
            sorted_lengths = (x.batch_sizes > torch.arange(len(output))[:, None]).sum(1)
            packed = pack_padded_sequence(output[order], sorted_lengths, batch_first=True)
            return x._replace(data=packed.data), state
        return output, state

    def final(
        self,
        x: Values,
        times: Tensor | PackedSequence | None = None,
        lengths: Tensor | Sequence[int] | None = None,
        state: GRUDState | None = None,
        mask: Tensor | PackedSequence | None = None,
    ) -> GRUDState:
        """Returns only the state of ``forward``. Under ``no_grad`` no output is stored."""
        return self._run(as_series(x, times, lengths, mask), state, sequence=False)[1]

    def _run(
        self, data: Series, state: GRUDState | None, sequence: bool
    ) -> tuple[Tensor, GRUDState]:
        batch = data.x.shape[0]
        if state is not None and not (isinstance(state, (tuple, list)) and len(state) == 5):
            raise TypeError("state must be a GRUDState from an earlier call or initial_state()")
        hidden, last, gap, time, lower = (None,) * 5 if state is None else state
        if lower is not None and lower.shape[-1] != (self.num_layers - 1) * self.output_size:
            raise ValueError("state comes from a GRUD with other layers or sizes")
        if self.num_layers == 1 and not self.bidirectional:
            done = self._cell(self._cells[0][0], data, (hidden, last, gap, time), sequence)
            if lower is None:
                lower = done.hidden.new_empty(batch, 0)
            return done.output, GRUDState(done.hidden, done.last, done.gap, done.time, lower)

        starts: Sequence[Tensor | None] = [None] * self.num_layers
        if hidden is not None and lower is not None:
            if hidden.shape != (batch, self.output_size):
                raise ValueError(f"state.hidden must have shape {[batch, self.output_size]}")
            starts = torch.cat([lower, hidden], 1).chunk(self.num_layers, 1)
        layers = [self._layer(0, data, (starts[0], last, gap, time), sequence)]
        for layer in range(1, self.num_layers):
            # NaN from a bad row below would pass for missing values; the state carries it on.
            start = 0 * layers[-1].hidden.detach()
            if (given := starts[layer]) is not None:
                start = start + given
            data = Series(layers[-1].output, None, data.lengths)
            layers.append(self._layer(layer, data, (start, None, None, None), sequence))
        lower = torch.cat([layer.hidden for layer in layers], 1)[:, : -self.output_size]
        bottom, top = layers[0], layers[-1]
        return top.output, GRUDState(top.hidden, bottom.last, bottom.gap, bottom.time, lower)

    def _layer(self, layer: int, data: Series, start: _Start, sequence: bool) -> Outputs:
        cells, sequence = self._cells[layer], sequence or layer + 1 < self.num_layers
        if not self.bidirectional:
            return self._cell(cells[0], data, start, sequence)
        hidden, last, gap = [(None, None) if t is None else t.tensor_split(2, 1) for t in start[:3]]
        ahead = self._cell(cells[0], data, (hidden[0], last[0], gap[0], start[3]), sequence)
        data = data.reversed(ahead.time.dtype)
        back = self._cell(cells[1], data, (hidden[1], last[1], gap[1], None), sequence)
        output = ahead.output
        if sequence:
            output = torch.cat([output, reversed_rows(back.output, data.lengths)], 2)
        return Outputs(
            output,
            torch.cat([ahead.hidden, back.hidden], 1),
            torch.cat([ahead.last, back.last], 1),
            torch.cat([ahead.gap, back.gap], 1),
            ahead.time,
        )

    def _cell(
        self, names: tuple[str | None, ...], data: Series, start: _Start, sequence: bool
    ) -> Outputs:
        # getattr takes a fifth of a streamed step, but is needed for a parametrised weight.
        plain = self._parameters
        weights: list[Any] = [
            None if name is None else plain[name] if name in plain else getattr(self, name)
            for name in names
        ]
        inputs = Inputs(data.x, data.times, data.lengths, None, *start, *weights)
        if self.training and self.dropout:
            paths = 1 + (inputs.weight_mh is not None) + (inputs.weight_dh is not None)
            width = paths * inputs.weight_ih.shape[1] + self.hidden_size
            keep = dropout_mask((inputs.x.shape[0], width), self.dropout, inputs.bias)
            inputs = inputs._replace(keep=keep)
        return run_cell(inputs, self.variant == "forward", sequence, data.sparse)
