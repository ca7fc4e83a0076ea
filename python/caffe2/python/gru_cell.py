"""Gated recurrent units."""

import functools
from collections.abc import Sequence
from typing import Any

from caffe2.python import brew, rnn_cell
from caffe2.python._ignored import warn_ignored
from caffe2.python._rnn.cells import EXTRA_INPUTS_ADVICE, Extras, GatedCell, dense


class GRUCell(GatedCell):
    """With `linear_before_reset`, the reset gate scales the projected state, as in PyTorch, and not the state."""

    _gate_count = 3

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        forget_bias: float,
        memory_optimization: bool,
        drop_states: bool = False,
        linear_before_reset: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(input_size, hidden_size, forget_bias, memory_optimization, drop_states, **kwargs)
        self.linear_before_reset = linear_before_reset

    def apply_override(
        self, model: Any, input_t: Any, seq_lengths: Any, states: Any, timestep: Any, extra_inputs: Extras = None
    ) -> Sequence[Any]:
        if extra_inputs:
            warn_ignored("GRUCell", ["extra_inputs"], EXTRA_INPUTS_ADVICE)

        def project(blob: Any, gate: str) -> Any:
            return dense(model, blob, f"{gate}_gate_t", self.hidden_size, self.hidden_size)

        net, (old,), gates = model.net, states, ["reset", "update", "output"]
        given = dict(zip(gates, net.Split(input_t, [f"input_t_{gate}" for gate in gates], axis=2), strict=True))
        sums = [net.Sum([project(old, gate), given[gate]], f"{gate}_sum") for gate in gates[:2]]
        reset = net.Sigmoid(sums[0], "reset")
        if self.linear_before_reset:
            remembered = net.Mul([reset, project(old, "output")], "remembered")
        else:
            remembered = project(net.Mul([reset, old], "remembered"), "output")
        joined = brew.concat(model, [*sums, net.Sum([remembered, given["output"]], "output_sum")], "gates_t", axis=2)
        news: Sequence[Any] = self._unit(net.GRUUnit, [old, joined], seq_lengths, timestep, self._state_names)
        return news


GRU = functools.partial(rnn_cell._LSTM, GRUCell)
