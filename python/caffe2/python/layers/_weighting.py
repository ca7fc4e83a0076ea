"""Weighted sums of a record's columns, chiefly of the losses of several tasks."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from caffe2.python import core, regularizer
from caffe2.python.layers.layers import ModelLayer, constant


def _weighted_sum(net: core.Net, blobs: Sequence[Any], weights: Sequence[Any], output: Any, **arguments: Any) -> None:
    net.WeightedSum([blob for pair in zip(blobs, weights, strict=True) for blob in pair], output, **arguments)


class _Weighting(ModelLayer):
    def _one_each(self, weights: Any, default: float | None = None) -> list[float]:
        """A weight for each column. Without a default, they are equal and sum to one."""
        count = len(self.input_record.field_blobs())
        self._require(count, "its input has no columns")
        if weights is None:
            return [1 / count if default is None else default] * count
        self._require(len(weights) == count, f"there are {len(weights)} weights for {count} columns")
        return list(map(float, weights))


class ConstantWeight(_Weighting):
    def __init__(
        self, model: Any, input_record: Any, weights: Any = None, name: str = "constant_weight", **kwargs: Any
    ) -> None:
        super().__init__(model, name, input_record, **kwargs)
        self.weights = self._one_each(weights)
        self.output_schema = self._floats(name="constant_weight")

    def add_ops(self, net: core.Net) -> None:
        weights = [net.Const(weight) for weight in self.weights]
        _weighted_sum(net, self.input_record.field_blobs(), weights, self.output_schema())


class BlobWeightedSum(_Weighting):
    """The weights are trained."""

    def __init__(
        self,
        model: Any,
        input_record: Any,
        init_weights: Any = None,
        weight_optim: Any = None,
        name: str = "blob_weighted_sum",
        **kwargs: Any,
    ) -> None:
        super().__init__(model, name, input_record, **kwargs)
        starts = enumerate(self._one_each(init_weights, 1.0))
        self.weights = [self.create_param(f"w_{index}", [1], constant(start), weight_optim) for index, start in starts]
        shapes = {dtype.shape for dtype in input_record.field_types()}
        self._require(len(shapes) == 1, f"its columns have rows of the shapes {sorted(shapes)}, which differ")
        self.output_schema = self._floats(shapes.pop(), "blob_weighted_sum_out")

    def add_ops(self, net: core.Net) -> None:
        _weighted_sum(net, self.input_record.field_blobs(), self.weights, self.output_schema(), grad_on_w=True)


class AdaptiveWeight(_Weighting):
    """Learns each loss's weight `w` as a precision: the result is the sum of `w * loss - log(2 * w) / 2`.

    The parameter is `-log(2 * w)` for "log_std". For "inv_var" it is `2 * w`, which `pos_optim_method` keeps positive.
    """

    def __init__(
        self,
        model: Any,
        input_record: Any,
        name: str = "adaptive_weight",
        optimizer: Any = None,
        weights: Any = None,
        enable_diagnose: bool = False,
        estimation_method: str = "log_std",
        pos_optim_method: str = "log_barrier",
        reg_lambda: float = 0.1,
        **kwargs: Any,
    ) -> None:
        super().__init__(model, name, input_record, **kwargs)
        precisions = 2 * np.array(self._one_each(weights), np.float32)
        self._require(precisions.min() > 0, f"the weights are {weights}, but must be positive")
        constraints = {
            "log_barrier": regularizer.LogBarrier(reg_lambda),
            "pos_grad_proj": regularizer.BoundedGradientProjection(lb=0, left_open=True),
        }
        self._is_logarithmic = estimation_method.lower() == "log_std"
        if self._is_logarithmic:
            self.mu = self.create_param("mu", precisions.shape, _given_values(-np.log(precisions)), optimizer)
        else:
            self._require(
                estimation_method.lower() == "inv_var", f'"{estimation_method}" is not "log_std" or "inv_var"'
            )
            constraint = constraints.get(pos_optim_method.lower())
            self._require(constraint, f'pos_optim_method is "{pos_optim_method}", not one of {list(constraints)}')
            self.k = self.create_param("k", precisions.shape, _given_values(precisions), optimizer, None, constraint)
        shown = range(len(precisions) if enable_diagnose else 0)
        self._shown = [self.get_next_blob_reference(f"adaptive_weight_{index}") for index in shown]
        for blob in self._shown:
            model.add_ad_hoc_plot_blob(blob)
        self.output_schema = self._floats(name="adaptive_weight")

    def add_ops(self, net: core.Net) -> None:
        losses, _ = net.Concat([net.FlattenToVec(blob) for blob in self.input_record.field_blobs()], 2, axis=0)
        precisions = net.Exp(net.Negative(self.mu)) if self._is_logarithmic else self.k
        log_variances = self.mu if self._is_logarithmic else net.Negative(net.Log(self.k))
        terms = net.Add([net.Mul([precisions, losses]), log_variances])
        net.Scale(net.SumElements(terms), self.output_schema(), scale=0.5)
        if self._shown:
            net.Split(net.Scale(precisions, scale=0.5), self._shown, axis=0)


def _given_values(values: Any) -> tuple[str, dict[str, Any]]:
    return "GivenTensorFill", {"values": values}


class HomotopyWeight(_Weighting):
    """Moves from the first of two losses to the second. The first one's weight falls from `max_weight` to
    `min_weight`: half of the way after `half_life` runs, and three quarters after `quad_life`."""

    def __init__(
        self,
        model: Any,
        input_record: Any,
        name: str = "homotopy_weight",
        min_weight: float = 0.0,
        max_weight: float = 1.0,
        half_life: float = 1e6,
        quad_life: float = 3e6,
        atomic_iter: Any = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(model, name, input_record, **kwargs)
        count = len(input_record.field_blobs())
        self._require(count == 2, f"its input has {count} columns, but two losses are wanted")
        self._require(min_weight < max_weight, f"min_weight is {min_weight}, which is not below {max_weight}")
        self._require(0 < 2 * half_life < quad_life, f"quad_life is {quad_life}, not more than twice {half_life}")
        self._range = (float(min_weight), float(max_weight))
        self.gamma, self.power = self.solve_inv_lr_params(half_life, quad_life)
        self._counter = self._iteration_counter() if atomic_iter is None else None
        self.atomic_iter = self._counter[1] if self._counter else atomic_iter
        self.output_schema = self._floats(name="homotopy_weight")

    def solve_inv_lr_params(self, half_life: float, quad_life: float) -> tuple[float, float]:
        """The numbers for which `(1 + gamma * t) ** -power` is a half at the one time and a quarter at the other."""
        gamma = (quad_life - 2 * half_life) / half_life**2
        return gamma, math.log(2) / math.log1p(gamma * half_life)

    def add_ops(self, net: core.Net) -> None:
        if self._counter:
            net.AtomicIter(self._counter, self.atomic_iter)
        low, high = self._range
        excess = net.LearningRate(
            self.atomic_iter, policy="inv", gamma=self.gamma, power=self.power, base_lr=high - low
        )
        weights = [net.Add([net.Const(low), excess]), net.Sub([net.Const(high), excess])]
        _weighted_sum(net, self.input_record.field_blobs(), weights, self.output_schema())
