"""What follows an update in some iterations: scaling, pruning, and averages of the parameter.

Iterations count from 1. A range of them includes its start and excludes its end.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from caffe2.python import core
from caffe2.python._optimizer.base import Update


@contextmanager
def _during(update: Update, start: int, end: int, step: int = 1) -> Iterator[core.Net]:
    """Gives a net that runs in every `step`th iteration from `start` on."""
    if step < 1:
        raise ValueError(f'the schedule of "{update.param}" has a step of {step}, but at least 1 is wanted')
    body = core.Net("scheduled")
    yield body
    net = update.net
    with core.DeviceScope(core.DeviceOption(core.caffe2_pb2.CPU)):
        zero, first, last = (net.Const([number], dtype=np.int64) for number in (0, start, end))
        is_within = net.And([net.GE([update.iteration, first]), net.LT([update.iteration, last])])
        is_on_step = net.EQ([net.Mod(net.Sub([update.iteration, first]), divisor=step), zero])
        is_due = net.And([is_within, is_on_step])
    written = {name for operator in body.Proto().op for name in operator.output}
    changed = [blob for blob in body.external_inputs if str(blob) in written]
    net.If([is_due, *body.external_inputs], changed, then_net=body.Proto())


def _move(net: core.Net, average: Any, param: Any, share: Any) -> None:
    net.Add([average, net.Mul([net.Sub([param, average]), share])], average)


def _start_average(update: Update, suffix: str) -> Any:
    average = update.state(suffix)
    return update.init_net.Copy(update.param, average)


def scale(update: Update, squares: Any, options: Any) -> None:
    arguments = {"stepsize": options.stepsize, "upper_bound_iter": options.upper_bound_iter}
    for blob in [update.param, squares] if options.to_aux else [update.param]:
        update.net.WeightScale([blob, update.iteration], blob, scale=float(options.scale), **arguments)


def average_exponentially(update: Update, ema_alpha: float, ema_start: int, ema_end: int, ema_step: int = 1) -> None:
    """Keeps `PARAM_ema`, of which each step leaves the share `ema_alpha`. It starts as the parameter."""
    average = _start_average(update, "ema")
    with _during(update, 1, ema_start) as net:
        _move(net, average, update.param, net.Const(1.0))
    with _during(update, ema_start, ema_end, ema_step) as net:
        _move(net, average, update.param, net.Const(1 - ema_alpha))


def average_evenly(
    update: Update,
    swa_avg_start_it: int,
    swa_avg_end_it: int,
    swa_feedback_start_it: int = 0,
    swa_feedback_end_it: int = 0,
    swa_feedback_step: int = 1,
) -> None:
    """Keeps the mean `PARAM_swa`, which replaces the parameter in the iterations of the feedback."""
    if swa_feedback_start_it < min(swa_avg_start_it, swa_feedback_end_it):
        raise ValueError(f"the feedback starts at {swa_feedback_start_it}, before the mean at {swa_avg_start_it}")
    average = _start_average(update, "swa")
    count = update.state("swa_count", shape=[1])
    with _during(update, swa_avg_start_it, swa_avg_end_it) as net:
        net.Add([count, net.Const(1.0)], count)
        _move(net, average, update.param, net.Reciprocal(count))
    with _during(update, swa_feedback_start_it, swa_feedback_end_it, swa_feedback_step) as net:
        _move(net, update.param, average, net.Const(1.0))


def prune(
    update: Update,
    mask_tensor: Any = None,
    mask_db_path: str | None = None,
    mask_db_type: str | None = None,
    mask_blob_name: str | None = None,
    prune_delays: Sequence[int] = (),
    prune_ratios: Sequence[float] = (),
    prune_block_size: int = 1,
) -> None:
    """Keeps the parameter at zero where `PARAM_mask` is. At each delay, that ratio of it is masked, smallest first."""
    if prune_block_size != 1:
        raise NotImplementedError(f"prune_block_size is {prune_block_size}, but only single elements are pruned")
    if len(prune_delays) != len(prune_ratios):
        raise ValueError(f"there are {len(prune_delays)} prune_delays, but {len(prune_ratios)} prune_ratios")
    param, init_net = update.param, update.init_net
    mask = update.state("mask", 1.0)
    if mask_tensor is not None:
        init_net.Mul([mask, init_net.Const(mask_tensor, dtype=np.float32)], mask)
    elif mask_db_path is not None:
        source = {"db": mask_db_path, "db_type": mask_db_type, "source_blob_names": [mask_blob_name or str(mask)]}
        init_net.Load([], mask, absolute_path=True, **source)
    init_net.Mul([param, mask], param)

    if update.is_sparse:
        rows = [update.net.Gather([blob, *update.indices]) for blob in (param, mask)]
        update.net.ScatterAssign([param, *update.indices, update.net.Mul(rows)], param)
    else:
        update.net.Mul([param, mask], param)
    for delay, ratio in zip(prune_delays, prune_ratios, strict=True):
        with _during(update, delay, delay + 1 if ratio > 0 else delay) as net:
            is_kept = net.GT([net.Abs(param), net.Quantile(param, quantile=float(ratio), abs=1)])
            net.Mul([mask, net.Cast(is_kept, to="float")], mask)
            net.Mul([param, mask], param)
