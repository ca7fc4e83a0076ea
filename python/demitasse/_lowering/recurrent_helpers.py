"""Helpers for recurrent layers. A row whose sequence has ended keeps its state, or drops it."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor


def fused_layer(
    x: Tensor,
    weights: Tensor,
    recurrent: Tensor,
    biases: Tensor | None,
    lengths: Tensor | None,
    states: list[Tensor | None],
    order: list[int],
    holds: list[int],
) -> tuple[Tensor, ...]:
    """One call of PyTorch's LSTM or GRU, for ONNX's weights and biases. `order` sorts their gates.

    PyTorch takes lengths only on the host. Instead, one more input is 1 past each sequence's end, where it drives the
    gates that `holds` marks shut or open, so that the state stays as it is.
    """
    weights, recurrent, biases = weights[0], recurrent[0], None if biases is None else biases[0]
    width = recurrent.shape[1]
    firsts = [x.new_zeros(1, x.shape[1], width) if state is None else state for state in states]
    if not x.shape[:2].numel():
        return x.new_zeros(len(x), 1, x.shape[1], width), *firsts
    if lengths is not None:
        has_ended = torch.arange(len(x), device=x.device)[:, None, None] >= lengths[:, None]
        x = torch.cat([x.masked_fill(has_ended, 0), has_ended.type_as(x)], 2)
        weights = torch.cat([weights, torch.cat([x.new_full([width, 1], 1e4 * hold) for hold in holds])], 1)
    biases = x.new_zeros(2 * len(weights)) if biases is None else biases
    # cuDNN wants all weights in one block of memory.
    listed = [
        part.chunk(len(order))[gate].flatten() for part in (weights, recurrent, *biases.chunk(2)) for gate in order
    ]
    sizes = [weights.numel(), recurrent.numel(), len(weights), len(weights)]
    mode = "lstm" if len(states) == 2 else "gru"
    y, *lasts = lstm_stack(x, firsts[0], firsts[-1], torch.cat(listed), sizes, width, mode, 1)
    if lengths is not None:
        ends = lengths.long().clamp(0, len(x))[None, :, None].expand(1, -1, width)
        y, lasts[0] = y.masked_fill(has_ended, 0), torch.cat([firsts[0], y]).gather(0, ends)
    return y[:, None], *lasts[: len(states)]


def lstm(
    x: Tensor,
    weights: Tensor,
    recurrent: Tensor,
    biases: Tensor | None = None,
    lengths: Tensor | None = None,
    hidden: Tensor | None = None,
    cell: Tensor | None = None,
) -> tuple[Tensor, ...]:
    """ONNX's LSTM, whose gates are in the order input, output, forget and cell."""
    return fused_layer(x, weights, recurrent, biases, lengths, [hidden, cell], [0, 2, 3, 1], [-1, 0, 1, 0])


def rnn(
    x: Tensor,
    weights: Tensor,
    recurrent: Tensor,
    biases: Tensor | None = None,
    lengths: Tensor | None = None,
    hidden: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    h, steps = x.new_zeros(x.shape[1], recurrent.shape[2]) if hidden is None else hidden[0], []
    for step, projected in enumerate(F.linear(x, weights[0], None if biases is None else sum(biases[0].chunk(2)))):
        is_live = torch.ones_like(h, dtype=torch.bool) if lengths is None else (step < lengths)[:, None]
        h = torch.where(is_live, (projected + F.linear(h, recurrent[0])).tanh(), h)
        steps.append(h * is_live)
    return torch.stack(steps)[:, None] if steps else x.new_zeros(0, 1, *h.shape), h[None]


def reversed_steps(x: Tensor, lengths: Tensor | None) -> Tensor:
    """Reverses each sequence of `[steps, batch, ...]`, and leaves its padding."""
    if lengths is None:
        return x.flip(0)
    steps = torch.arange(len(x), device=x.device)[:, None]
    return x[torch.where(steps < lengths, lengths - 1 - steps, steps), torch.arange(x.shape[1], device=x.device)]


def in_directions(
    layer: Callable[..., tuple[Tensor, ...]], reversals: list[bool], x: Tensor, *inputs: Tensor | None
) -> list[Tensor]:
    """Runs a recurrent layer once for each direction. Its input 3 after `x`, the lengths, belongs to all of them."""
    lengths, results = inputs[3] if len(inputs) > 3 else None, []
    for direction, is_reversed in enumerate(reversals):
        own = [each if each is None or each is lengths else each[direction, None] for each in inputs]
        y, *states = layer(reversed_steps(x, lengths) if is_reversed else x, *own)
        results.append([reversed_steps(y[:, 0], lengths)[:, None] if is_reversed else y, *states])
    return [torch.cat(parts, 1 if output == 0 else 0) for output, parts in enumerate(zip(*results, strict=True))]


def gru(
    x: Tensor,
    weights: Tensor,
    recurrent: Tensor,
    biases: Tensor | None = None,
    lengths: Tensor | None = None,
    hidden: Tensor | None = None,
    linear_before_reset: bool = False,
) -> tuple[Tensor, ...]:
    """ONNX's GRU, whose gates are in the order update, reset and new."""
    if linear_before_reset or not len(x):
        return fused_layer(x, weights, recurrent, biases, lengths, [hidden], [1, 0, 2], [1, 0, 0])
    outer, inner = (x.new_zeros(2 * weights.shape[1]) if biases is None else biases[0]).chunk(2)
    h, steps = x.new_zeros(x.shape[1], recurrent.shape[2]) if hidden is None else hidden[0], []
    for step, projected in enumerate(F.linear(x, weights[0], outer)):
        given, own = projected.chunk(3, 1), F.linear(h, recurrent[0], inner).chunk(3, 1)
        keep, reset = (given[0] + own[0]).sigmoid(), (given[1] + own[1]).sigmoid()
        past = F.linear(reset * h, recurrent[0], inner).chunk(3, 1)[2]
        is_live = torch.ones_like(h, dtype=torch.bool) if lengths is None else (step < lengths)[:, None]
        h = torch.where(is_live, torch.lerp((given[2] + past).tanh(), h, keep), h)
        steps.append(h * is_live)
    return torch.stack(steps)[:, None], h[None]


def lstm_stack(
    x: Tensor, hidden: Tensor, cell: Tensor, weights: Tensor, sizes: list[int], width: int, mode: str, directions: int
) -> tuple[Tensor, Tensor, Tensor]:
    """`sizes` are those of all layers' two matrices, and then of their two biases."""
    parts, count = weights.flatten().split(sizes), len(sizes) // 4
    listed = []
    for layer in range(count):
        matrices, biases = parts[2 * layer :][:2], parts[2 * (count + layer) :][:2]
        listed += [*(matrix.view(len(biases[0]), -1) for matrix in matrices), *biases]
    hidden, cell = (state.reshape(count, x.shape[1], width).contiguous() for state in (hidden, cell))
    options = listed, True, count // directions, 0.0, weights.requires_grad, directions == 2, False
    if mode == "gru":
        return *torch.gru(x, hidden, *options), cell
    results: tuple[Tensor, Tensor, Tensor] = torch.lstm(x, (hidden, cell), *options)
    return results


def until_end(new: Tensor, old: Tensor, lengths: Tensor | None, step: Tensor, drops: bool) -> Tensor:
    if lengths is None:
        return new
    return torch.where(step.reshape([]) < lengths.reshape(-1, 1), new, 0 if drops else old.reshape(new.shape))


def lstm_gates(sums: Tensor, forget_bias: float) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    admit, keep, show, new = sums.chunk(4, -1)
    return admit.sigmoid(), (keep + forget_bias).sigmoid(), show.sigmoid(), new.tanh()


def lstm_unit(
    step: Tensor,
    hidden: Tensor,
    cell: Tensor,
    sums: Tensor,
    lengths: Tensor | None = None,
    *,
    forget_bias: float,
    drops: bool,
) -> tuple[Tensor, Tensor]:
    admit, keep, show, new = lstm_gates(sums, forget_bias)
    new_cell = torch.addcmul(keep * cell, admit, new)
    new_hidden = show * new_cell.tanh()
    return until_end(new_hidden, hidden, lengths, step, drops), until_end(new_cell, cell, lengths, step, drops)


def lstm_unit_gradients(
    step: Tensor,
    cell: Tensor,
    sums: Tensor,
    new_cell: Tensor,
    dhidden: Tensor,
    dcell: Tensor,
    lengths: Tensor | None = None,
    *,
    forget_bias: float,
    drops: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """Those of the old hidden state, the old cell and the sums."""
    through_sigmoid, through_tanh = torch.ops.aten.sigmoid_backward, torch.ops.aten.tanh_backward
    admit, keep, show, new = lstm_gates(sums, forget_bias)
    dhidden, dcell, squashed = (
        dhidden.reshape(cell.shape),
        dcell.reshape(cell.shape),
        new_cell.reshape(cell.shape).tanh(),
    )
    total = dcell + through_tanh(dhidden * show, squashed)
    dsums = [
        through_sigmoid(total * new, admit),
        through_sigmoid(total * cell, keep),
        through_sigmoid(dhidden * squashed, show),
        through_tanh(total * admit, new),
    ]
    return (
        until_end(torch.zeros_like(cell), dhidden, lengths, step, drops),
        until_end(total * keep, dcell, lengths, step, drops),
        until_end(torch.cat(dsums, -1), sums, lengths, step, drops=True),
    )


def gru_unit(step: Tensor, hidden: Tensor, sums: Tensor, lengths: Tensor | None = None, *, drops: bool) -> Tensor:
    _, keep, new = sums.chunk(3, -1)
    return until_end(torch.lerp(new.tanh(), hidden, keep.sigmoid()), hidden, lengths, step, drops)
