"""Optimizers that scale their steps by the gradients seen so far. Further keywords go to `LearningRate`."""

from typing import Any

from caffe2.python import core
from caffe2.python._optimizer import schedules
from caffe2.python._optimizer.base import Method, Update

FP16_ENGINES = ["SIMD_Q_FP16", "SIMD_Q_STOC_FP16", "SIMD_Q_STOC_MKL_FP16"]


def _refuse(**options: Any) -> None:
    if given := [name for name, value in options.items() if value]:
        raise NotImplementedError(f"{given[0]} is not supported")


def _reports(optimizer: Any, update: Update) -> list[str]:
    count = 2 if optimizer.output_effective_lr_and_update else int(optimizer.output_effective_lr)
    return [] if update.is_sparse else ["effective_lr", "update"][:count]


class AdagradOptimizer(Method):
    """Divides the rate by the root of the summed squares, of each element or with `rowWise` of each row."""

    def __init__(
        self,
        alpha: float = 0.01,
        epsilon: float = 1e-4,
        decay: float = 1,
        weight_decay: float = 0.0,
        policy: str = "fixed",
        sparse_dedup_aggregator: str | None = None,
        rowWise: bool = False,
        engine: str = "",
        lars: float | None = None,
        output_effective_lr: bool = False,
        output_effective_lr_and_update: bool = False,
        pruning_options: Any = None,
        swa_options: Any = None,
        ema_options: Any = None,
        weight_scale: Any = None,
        counter_halflife: int = -1,
        **kwargs: Any,
    ) -> None:
        if engine in FP16_ENGINES:
            raise NotImplementedError(f'the engine "{engine}" is not supported')
        super().__init__(alpha, policy, sparse_dedup_aggregator, engine, lars, **kwargs)
        self.epsilon, self.decay, self.weight_decay = epsilon, decay, float(weight_decay)
        self.rowWise, self.counter_halflife = rowWise, counter_halflife
        self.pruning_options, self.weight_scale = pruning_options, weight_scale
        self.swa_options, self.ema_options = swa_options, ema_options
        self.output_effective_lr = output_effective_lr
        self.output_effective_lr_and_update = output_effective_lr_and_update

    def _add(self, update: Update, rate: float) -> None:
        assert not update.is_sparse or self.decay == 1, f'decay must be 1 for the sparse gradient of "{update.param}"'
        inputs = [*update.gradient, update.rate(rate)]
        arguments: dict[str, Any] = {"epsilon": self.epsilon}
        if not update.is_sparse:
            arguments["decay"] = float(self.decay)
        # A vector is taken for a bias, which is not decayed.
        if self.weight_decay > 0 and len(update.shape() or []) != 1:
            arguments["weight_decay"] = self.weight_decay
        if self.rowWise:
            update.require(True, "rowWise")
            squares = update.row_state("avg_squared_sum")
            self._add_row_wise(update, squares, inputs, arguments)
        else:
            squares = update.state("squared_sum")
            update.apply(update.named("Adagrad"), [squares], inputs, *_reports(self, update), **arguments)
        if self.weight_scale:
            schedules.scale(update, squares, self.weight_scale)
        if self.swa_options:
            schedules.average_evenly(update, **self.swa_options)
        if self.pruning_options:
            schedules.prune(update, **self.pruning_options)
        if self.ema_options:
            schedules.average_exponentially(update, **self.ema_options)

    def _add_row_wise(self, update: Update, squares: Any, inputs: list[Any], arguments: dict[str, Any]) -> None:
        if self.counter_halflife <= 0:
            update.apply("RowWiseSparseAdagrad", [squares], inputs, **arguments)
            return
        counts = update.row_state("update_counter", dtype=core.DataType.DOUBLE)
        counter = [update.row_state("prev_update_iter", 0, dtype=core.DataType.INT64), counts]
        halflife = {"counter_halflife": self.counter_halflife}
        update.apply("RowWiseSparseAdagrad", [squares], [*inputs, counts], **arguments, **halflife)
        update.net.RowWiseCounter([*counter, *update.indices, update.share(update.iteration)], counter, **halflife)


class WngradOptimizer(Method):
    """Divides the rate by one total for each parameter, which starts at `moment_init`."""

    def __init__(
        self,
        alpha: float = 1.0,
        epsilon: float = 1e-9,
        policy: str = "fixed",
        sparse_dedup_aggregator: str | None = None,
        engine: str = "",
        moment_init: float = 100.0,
        lars: float | None = None,
        output_effective_lr: bool = False,
        output_effective_lr_and_update: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(alpha, policy, sparse_dedup_aggregator, engine, lars, **kwargs)
        self.epsilon, self.moment_init = epsilon, moment_init
        self.output_effective_lr = output_effective_lr
        self.output_effective_lr_and_update = output_effective_lr_and_update

    def _add(self, update: Update, rate: float) -> None:
        total = update.state("moment", float(self.moment_init), shape=[1])
        inputs = [*update.gradient, update.rate(rate)]
        update.apply(update.named("Wngrad"), [total], inputs, *_reports(self, update), epsilon=self.epsilon)


class StormOptimizer(Method):
    """Momentum whose rate and memory follow the cube root of all squared gradients so far."""

    _rate_attribute = "lr"

    def __init__(
        self,
        lr: float = 0.1,
        momentum: float = 10.0,
        beta: float = 0.1,
        grad_sq_init: float = 0.01,
        policy: str = "fixed",
        sparse_dedup_aggregator: str | None = None,
        lars: float | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(lr, policy, sparse_dedup_aggregator, "", lars, **kwargs)
        self.momentum, self.beta, self.grad_sq_init = momentum, beta, grad_sq_init

    def _add(self, update: Update, rate: float) -> None:
        state = [update.state("moment"), update.state("grad_sq_sum", float(self.grad_sq_init), shape=[1])]
        inputs = [update.values, *update.indices, update.rate(rate)]
        update.apply(update.named("Storm"), state, inputs, momentum=self.momentum, beta=self.beta)


class AdadeltaOptimizer(Method):
    """Scales each gradient by the ratio of the recent steps' size to the recent gradients'."""

    def __init__(
        self,
        alpha: float = 0.01,
        epsilon: float = 1e-4,
        decay: float = 0.95,
        policy: str = "fixed",
        sparse_dedup_aggregator: str | None = None,
        engine: str = "",
        **kwargs: Any,
    ) -> None:
        super().__init__(alpha, policy, sparse_dedup_aggregator, engine, **kwargs)
        self.epsilon, self.decay = epsilon, decay

    def _add(self, update: Update, rate: float) -> None:
        state = [update.state("squared_moment"), update.state("squared_moment_update")]
        inputs = [*update.gradient, update.rate(rate)]
        update.apply(update.named("Adadelta"), state, inputs, epsilon=self.epsilon, decay=self.decay)


class _RegularizedLeader(Method):
    _kind: str

    def __init__(
        self,
        alpha: float = 0.01,
        beta: float = 1e-4,
        lambda1: float = 0,
        lambda2: float = 0,
        sparse_dedup_aggregator: str | None = None,
        engine: str = "",
    ) -> None:
        super().__init__(alpha, "fixed", sparse_dedup_aggregator, engine)
        self.beta, self.lambda1, self.lambda2 = beta, lambda1, lambda2

    def _add(self, update: Update, rate: float) -> None:
        sums = update.state(f"{self._kind.lower()}_nz", extra_shape=[2])
        settings = {"alpha": rate, "beta": self.beta, "lambda1": self.lambda1, "lambda2": self.lambda2}
        update.apply(update.named(self._kind), [sums], update.gradient, **settings)


class FtrlOptimizer(_RegularizedLeader):
    """FTRL-Proximal, with an L1 penalty `lambda1` and an L2 penalty `lambda2`."""

    _kind = "Ftrl"


class GFtrlOptimizer(_RegularizedLeader):
    """FTRL with a group lasso, which zeroes whole columns."""

    _kind = "GFtrl"

    def _add(self, update: Update, rate: float) -> None:
        update.require(False, self._kind)
        super()._add(update, rate)


class AdamOptimizer(Method):
    """Adam. `rowWise`, `enableRAdam` and `use_smart_decay` choose among its forms for sparse gradients."""

    def __init__(
        self,
        alpha: float = 0.001,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-8,
        policy: str = "fixed",
        use_lr_adaption: bool = False,
        lr_alpha: float = 0.01,
        normalized_lr_adaption: bool = True,
        sparse_dedup_aggregator: str | None = None,
        rowWise: bool = False,
        engine: str = "",
        enableRAdam: bool = False,
        use_smart_decay: bool = False,
        **kwargs: Any,
    ) -> None:
        if use_smart_decay and (rowWise or enableRAdam or use_lr_adaption):
            raise NotImplementedError("use_smart_decay cannot be combined with rowWise, enableRAdam or use_lr_adaption")
        assert not (rowWise and enableRAdam), "rowWise cannot be combined with enableRAdam"
        super().__init__(alpha, policy, sparse_dedup_aggregator, engine, **kwargs)
        self.beta1, self.beta2, self.epsilon = beta1, beta2, epsilon
        self.use_lr_adaption, self.lr_alpha = use_lr_adaption, lr_alpha
        self.normalized_lr_adaption = normalized_lr_adaption
        self.rowWise, self.enableRAdam, self.use_smart_decay = rowWise, enableRAdam, use_smart_decay

    def _add(self, update: Update, rate: float) -> None:
        step_size, kind, state = update.rate(rate), update.named("Adam"), [update.state("first_moment")]
        arguments = {"beta1": self.beta1, "beta2": self.beta2, "epsilon": self.epsilon}
        state.append(update.row_state("avg_second_moment") if self.rowWise else update.state("second_moment"))
        if self.rowWise:
            update.require(True, "rowWise")
            kind = "RowWiseSparseAdam"
        elif self.use_smart_decay:
            last_seen = update.row_state("last_seen", 0, dtype=core.DataType.INT64)
            if update.is_sparse:
                kind, state = "SmartDecaySparseAdam", [*state, last_seen]
        elif update.is_sparse:
            arguments["enableRAdam"] = self.enableRAdam
        inputs = [*update.gradient, step_size, update.share(update.iteration)]
        outputs = update.apply(kind, state, inputs, *["effective_grad"][: self.use_lr_adaption], **arguments)
        if self.use_lr_adaption:
            settings = {"lr_alpha": self.lr_alpha, "normalized_lr_adaption": self.normalized_lr_adaption}
            update.net.LearningRateAdaption([step_size, update.values, outputs[-1]], [step_size], **settings)


class DecayAdagradOptimizer(Method):
    """Adagrad with momentum and decoupled weight decay. A sparse gradient gets plain Adagrad."""

    def __init__(
        self,
        alpha: float = 0.01,
        beta1: float = 0.0,
        beta2: float = 0.999,
        epsilon: float = 0.1,
        weight_decay: float = 0.0,
        ema_options: Any = None,
        bias_correction_first: bool = True,
        policy: str = "fixed",
        engine: str = "",
        **kwargs: Any,
    ) -> None:
        _refuse(ema_options=ema_options)
        super().__init__(alpha, policy, None, engine, **kwargs)
        self.beta1, self.beta2, self.epsilon = beta1, beta2, epsilon
        self.weight_decay, self.bias_correction_first = weight_decay, bias_correction_first

    def _add(self, update: Update, rate: float) -> None:
        inputs = [*update.gradient, update.rate(rate)]
        if update.is_sparse:
            update.apply("SparseAdagrad", [update.state("squared_sum")], inputs, epsilon=self.epsilon)
            return
        # Saved checkpoints hold the first moment under this misspelt name.
        state = [update.state("first_mo1ment"), update.state("second_moment")]
        names = "beta1", "beta2", "epsilon", "weight_decay", "bias_correction_first"
        settings = {name: getattr(self, name) for name in names}
        update.apply("DecayAdagrad", state, [*inputs, update.share(update.iteration)], **settings)
