"""Gradient descent, plain and with momentum."""

from typing import Any

from caffe2.python import core, utils
from caffe2.python._optimizer.base import Method, Update


class SgdOptimizer(Method):
    """Stochastic gradient descent. Further keywords go to `LearningRate`."""

    _rate_attribute = "base_learning_rate"

    def __init__(
        self,
        base_learning_rate: float = 0.01,
        policy: str = "fixed",
        momentum: float = 0.0,
        nesterov: bool = True,
        sparse_dedup_aggregator: str | None = None,
        lars: float | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(base_learning_rate, policy, sparse_dedup_aggregator, "", lars, **kwargs)
        self.momentum, self.nesterov = momentum, nesterov

    def _add(self, update: Update, rate: float) -> None:
        # The operators with momentum subtract their step, and the others add it.
        step_size = update.rate(-rate if self.momentum > 0 else rate)
        one = update.share(update.constant("ONE", 1))
        if self.momentum > 0:
            self._add_momentum(update, update.named("MomentumSGDUpdate"), update.state("momentum"), step_size)
        else:
            add = update.net.ScatterWeightedSum if update.is_sparse else update.net.WeightedSum
            add([update.param, one, *update.gradient, step_size], update.param)

    def _add_momentum(self, update: Update, kind: str, moment: Any, step_size: Any, **arguments: Any) -> None:
        getattr(update.net, kind)(
            [update.values, moment, step_size, update.param, *update.indices],
            [update.values, moment, update.param],
            momentum=self.momentum,
            nesterov=self.nesterov,
            **arguments,
        )


class MultiPrecisionSgdOptimizer(SgdOptimizer):
    """Updates the float32 copy of a float16 parameter, so that small steps are not rounded away."""

    def __init__(
        self,
        base_learning_rate: float = 0.1,
        momentum: float = 0.0,
        policy: str = "fixed",
        nesterov: bool = True,
        sparse_dedup_aggregator: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(base_learning_rate, policy, momentum, nesterov, sparse_dedup_aggregator, **kwargs)

    def _add(self, update: Update, rate: float) -> None:
        precise = (update.info.blob_copy or {}).get(core.DataType.FLOAT)
        if precise is None:
            self._add_precisely(update, rate)
            return
        update.require(False, "a float16 parameter")
        narrow, update.param = update.param, precise
        update.values = update.net.HalfToFloat(update.values, f"{update.values}_fp32")
        self._add_precisely(update, rate)
        update.net.FloatToHalf(precise, narrow)

    def _add_precisely(self, update: Update, rate: float) -> None:
        super()._add(update, rate)


class FP16SgdOptimizer(MultiPrecisionSgdOptimizer):
    """`MultiPrecisionSgdOptimizer` with weight decay in the same operator."""

    def __init__(
        self,
        base_learning_rate: float = 0.1,
        momentum: float = 0.0,
        policy: str = "fixed",
        nesterov: bool = True,
        weight_decay: float = 0.0001,
        sparse_dedup_aggregator: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(base_learning_rate, momentum, policy, nesterov, sparse_dedup_aggregator, **kwargs)
        self.weight_decay = weight_decay

    def _add_precisely(self, update: Update, rate: float) -> None:
        update.require(False, type(self).__name__)
        moment, step_size = update.state("momentum_fp32"), update.rate(-rate)
        self._add_momentum(update, "FP32MomentumSGDUpdate", moment, step_size, weight_decay=self.weight_decay)


class WeightDecayBuilder(Method):
    """Adds `weight_decay` times a parameter to its gradient, for the optimizer that follows."""

    _rate_attribute = "weight_decay"

    def __init__(self, weight_decay: float) -> None:
        super().__init__(weight_decay)

    def _add(self, update: Update, rate: float) -> None:
        if update.is_sparse:
            raise ValueError(f'weight decay cannot be added to the sparse gradient of "{update.param}"')
        terms = [update.values, update.constant("ONE", 1), update.param, update.constant("wd", rate)]
        update.net.WeightedSum(terms, update.values)


class RmsPropOptimizer(Method):
    """Divides the gradient by the root of its average square."""

    def __init__(
        self,
        alpha: float = 0.01,
        decay: float = 0.9,
        momentum: float = 0.0,
        epsilon: float = 1e-5,
        policy: str = "fixed",
        engine: str = "",
        **kwargs: Any,
    ) -> None:
        super().__init__(alpha, policy, None, engine, **kwargs)
        self.decay, self.momentum, self.epsilon = decay, momentum, epsilon

    def _add(self, update: Update, rate: float) -> None:
        update.require(False, "RmsProp")
        squares, moment = update.state("mean_squares"), update.state("momentum")
        direction, *_ = update.net.RmsProp(
            [update.values, squares, moment, update.constant("ONE", 1)],
            [core.BlobReference(f"{update.param}_grad_o"), squares, moment],
            decay=self.decay,
            momentum=self.momentum,
            epsilon=self.epsilon,
        )
        step_size = update.rate(-rate)
        update.net.MomentumSGDUpdate([direction, moment, step_size, update.param], [direction, moment, update.param])


class YellowFinOptimizer(Method):
    """Momentum that tunes its own rate and decay, starting from `alpha` and `mu`."""

    def __init__(
        self,
        alpha: float = 0.1,
        mu: float = 0.0,
        beta: float = 0.999,
        curv_win_width: int = 20,
        zero_debias: bool = True,
        epsilon: float = 1e-6,
        policy: str = "fixed",
        sparse_dedup_aggregator: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(alpha, policy, sparse_dedup_aggregator, **kwargs)
        self.mu, self.beta, self.epsilon = mu, beta, epsilon
        self.curv_win_width, self.zero_debias = curv_win_width, zero_debias

    def _add(self, update: Update, rate: float) -> None:
        update.require(False, "YellowFin")
        state = [
            update.state("moment"),
            update.state("lr_avg", rate, shape=[1]),
            update.state("mu_avg", float(self.mu), shape=[1]),
            update.state("curv_win", shape=[self.curv_win_width]),
            update.state("g_avg"),
            update.state("g2_avg"),
            update.state("scalars_memory", shape=[5]),
        ]
        iteration = update.share(utils.BuildUniqueMutexIter(update.init_net, update.net))
        settings = {name: getattr(self, name) for name in ("beta", "epsilon", "curv_win_width", "zero_debias")}
        update.apply("YellowFin", state, [update.values, iteration], **settings)
