"""Regularizers of one parameter. A penalty is added to the loss, and a constraint follows the optimizer's update."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from caffe2.python import core, utils


class RegularizationBy:
    AFTER_OPTIMIZER = "after_optimizer"
    ON_LOSS = "on_loss"


class Regularizer:
    """A subclass defines `_run_on_loss`, which returns the penalty's blob, or `_run_after_optimizer`, or both."""

    kEpsilon = 1e-9

    def __call__(
        self, net: core.Net, param_init_net: core.Net, param: Any, grad: Any = None, by: str | None = None
    ) -> Any:
        assert isinstance(param, core.BlobReference), f"a parameter is a BlobReference, not {type(param).__name__}"
        assert by in ("on_loss", "after_optimizer"), f'by is {by!r}, but "on_loss" or "after_optimizer" is wanted'
        return getattr(self, f"_run_{by}")(net, param_init_net, param, grad)

    def _run_on_loss(self, net: core.Net, param_init_net: core.Net, param: Any, grad: Any = None) -> Any:
        return None

    def _run_after_optimizer(self, net: core.Net, param_init_net: core.Net, param: Any, grad: Any) -> None:
        pass

    def _checked(self, name: str, value: float, least: float = 0) -> float:
        assert value >= least, f"{type(self).__name__}: {name} is {value}, but must be at least {least}"
        return float(value)


class _Penalty(Regularizer):
    """`reg_lambda` times a measure of the parameter."""

    def __init__(self, reg_lambda: float) -> None:
        self.reg_lambda = self._checked("reg_lambda", reg_lambda)

    def _measure(self, net: core.Net, param: Any) -> Any:
        raise NotImplementedError

    def _run_on_loss(self, net: core.Net, param_init_net: core.Net, param: Any, grad: Any = None) -> Any:
        name = net.NextScopedBlob(f"{param}_{type(self).__name__}")
        return net.Scale(self._measure(net, param), name, scale=self.reg_lambda)


def _column_squares(net: core.Net, param: Any) -> Any:
    return net.ReduceFrontSum(net.Sqr(param))


class L1Norm(_Penalty):
    """The sum of the magnitudes."""

    def _measure(self, net: core.Net, param: Any) -> Any:
        return net.LpNorm(param, p=1)


class L2Norm(_Penalty):
    """The sum of the squares."""

    def _measure(self, net: core.Net, param: Any) -> Any:
        return net.LpNorm(param, p=2)


class LpNorm(_Penalty):
    """The `p_value` norm of the lengths of a matrix's columns, which drives whole input features to zero."""

    def __init__(self, reg_lambda: float, p_value: float = 0.5) -> None:
        super().__init__(reg_lambda)
        self.p_value = self._checked("p_value", p_value, self.kEpsilon)

    def _measure(self, net: core.Net, param: Any) -> Any:
        powers = net.Pow(_column_squares(net, param), exponent=self.p_value / 2)
        return net.Pow(net.ReduceFrontSum(powers), exponent=1 / self.p_value)


class L0ApproxNorm(_Penalty):
    """The number of a matrix's columns in use, beyond `budget`. A column shorter than `alpha` counts in proportion."""

    def __init__(self, reg_lambda: float, alpha: float = 0.01, budget: float = 0) -> None:
        super().__init__(reg_lambda)
        self.alpha = self._checked("alpha", alpha, self.kEpsilon)
        self.budget = self._checked("budget", budget)

    def _measure(self, net: core.Net, param: Any) -> Any:
        lengths = net.Clip(net.Sqrt(_column_squares(net, param)), max=self.alpha)
        count = net.Scale(net.ReduceFrontSum(lengths), scale=1 / self.alpha)
        return net.Relu(net.Sub([count, net.Const([self.budget])])) if self.budget else count


class L1NormTrimmed(_Penalty):
    """The sum of the magnitudes, without the `k` largest along the last axis."""

    def __init__(self, reg_lambda: float, k: int) -> None:
        super().__init__(reg_lambda)
        self.k = int(self._checked("k", k, 1))

    def _measure(self, net: core.Net, param: Any) -> Any:
        magnitudes = net.Abs(param)
        largest, _ = net.TopK(magnitudes, 2, k=self.k)
        return net.Sub([net.SumElements(magnitudes), net.SumElements(largest)])


class GroupL1Norm(_Penalty):
    """The sum of the lengths of groups of columns, each times the root of its size. `groups` has the sizes."""

    def __init__(self, reg_lambda: float, groups: Sequence[int], stabilizing_val: float = 0) -> None:
        super().__init__(reg_lambda)
        self.groups = list(groups)
        self.stabilizing_val = float(stabilizing_val)

    def _measure(self, net: core.Net, param: Any) -> Any:
        squares = net.LengthsSum([_column_squares(net, param), net.Const(self.groups, dtype="int32")])
        lengths = net.Sqrt(net.Add([squares, net.Const(self.stabilizing_val)]))
        return net.LpNorm(net.Mul([lengths, net.Const([math.sqrt(size) for size in self.groups])]), p=1)


class ElasticNet(Regularizer):
    """`L1Norm(l1)` plus `L2Norm(l2)`."""

    def __init__(self, l1: float, l2: float) -> None:
        self._terms: list[Regularizer] = [L1Norm(l1), L2Norm(l2)]

    def _run_on_loss(self, net: core.Net, param_init_net: core.Net, param: Any, grad: Any = None) -> Any:
        return net.Add([term._run_on_loss(net, param_init_net, param) for term in self._terms])


class ElasticNetL1NormTrimmed(ElasticNet):
    """`L1NormTrimmed(l1, k)` plus `L2Norm(l2)`."""

    def __init__(self, l1: float, l2: float, k: int) -> None:
        self._terms = [L1NormTrimmed(l1, k), L2Norm(l2)]


class _RowConstraint(Regularizer):
    """An operator on the rows of a table that the last update touched."""

    _operator: str
    _arguments: dict[str, Any]

    def _run_after_optimizer(self, net: core.Net, param_init_net: core.Net, param: Any, grad: Any) -> None:
        if not isinstance(grad, core.GradientSlice):
            raise NotImplementedError(f'{type(self).__name__} needs a sparse gradient, which "{param}" does not have')
        getattr(net, self._operator)([param, grad.indices], param, **self._arguments)


class MaxNorm(_RowConstraint):
    """Shortens rows that are longer than `norm`. `dtype` is "fp16" for a table of float16."""

    def __init__(self, norm: float = 1.0, dtype: str | None = None) -> None:
        self._operator = "Float16SparseNormalize" if dtype == "fp16" else "SparseNormalize"
        self._arguments = {"norm": self._checked("norm", norm, self.kEpsilon), "use_max_norm": True}


class ConstantNorm(MaxNorm):
    """Scales rows to the length `norm`."""

    def __init__(self, norm: float = 1.0) -> None:
        super().__init__(norm)
        self._arguments["use_max_norm"] = False


class SparseLpNorm(_RowConstraint):
    """Moves rows towards zero: by `reg_lambda` if `p` is 1, and by that share of themselves if it is 2."""

    _operator = "SparseLpRegularizer"

    def __init__(self, p: float, reg_lambda: float) -> None:
        assert p in (1, 2), f"SparseLpNorm: p is {p}, but 1 or 2 is wanted"
        self._arguments = {"p": float(p), "reg_lambda": self._checked("reg_lambda", reg_lambda)}


class SparseL1Norm(SparseLpNorm):
    def __init__(self, reg_lambda: float) -> None:
        super().__init__(1, reg_lambda)


class SparseL2Norm(SparseLpNorm):
    def __init__(self, reg_lambda: float) -> None:
        super().__init__(2, reg_lambda)


class BoundedGradientProjection(Regularizer):
    """Clips the parameter to `lb` and `ub`. An open end moves inwards by `epsilon`."""

    def __init__(
        self,
        lb: float | None = None,
        ub: float | None = None,
        left_open: bool = False,
        right_open: bool = False,
        epsilon: float | None = None,
    ) -> None:
        margin = self.kEpsilon if epsilon is None else self._checked("epsilon", epsilon)
        self._low = None if lb is None else float(lb) + (margin if left_open else 0)
        self._high = None if ub is None else float(ub) - (margin if right_open else 0)
        if self._low is not None and self._high is not None:
            self._checked("the upper bound", self._high, self._low)

    def _run_after_optimizer(self, net: core.Net, param_init_net: core.Net, param: Any, grad: Any) -> None:
        rows = list(grad) if isinstance(grad, core.GradientSlice) else []
        net.EnsureClipped([param, *rows], param, min=self._low, max=self._high)


class LogBarrier(BoundedGradientProjection):
    """Keeps a parameter positive by the penalty `-sum(log(param))`, whose weight falls as a learning rate does."""

    def __init__(
        self, reg_lambda: float, discount_policy: str = "inv", discount_options: Mapping[str, Any] | None = None
    ) -> None:
        super().__init__(lb=0, left_open=True)
        self.reg_lambda = self._checked("reg_lambda", reg_lambda)
        self._discount = {"policy": discount_policy, **(discount_options or {"gamma": 1.0, "power": 1.0})}

    def _run_on_loss(self, net: core.Net, param_init_net: core.Net, param: Any, grad: Any = None) -> Any:
        logarithms = net.SumElements(net.Log(net.Clip(param, min=self._low)))
        iteration = utils.BuildUniqueMutexIter(param_init_net, net)
        weight = net.LearningRate(iteration, base_lr=-self.reg_lambda, **self._discount)
        return net.Mul([logarithms, net.StopGradient(weight)])
