"""Losses over a batch. Most take a `weight` for each example, and are left out of the prediction net."""

from typing import Any

import numpy as np

from caffe2.python import core, schema
from caffe2.python.layers.layers import ModelLayer, constant
from caffe2.python.layers.tags import Tags


def _vector(net: core.Net, column: Any) -> Any:
    return net.FlattenToVec(column())


def _matrix(net: core.Net, blob: Any) -> Any:
    """A row for each example, be it a number or a tensor."""
    return net.Flatten(blob, axis=1)


def _given(net: core.Net, column: Any) -> Any:
    """Labels or weights as floats that get no gradient."""
    return net.StopGradient(net.Cast(column(), to=core.DataType.FLOAT))


def _smooth_classes(net: core.Net, labels: Any, matrix: Any) -> Any:
    return net.Gather([matrix, net.FlattenToVec(net.Cast(labels, to=core.DataType.INT64))])


class _Loss(ModelLayer):
    """A subclass names the fields that it needs, and gives a vector of terms."""

    _fields: tuple[str, ...] = ("label", "prediction")
    _output_name = "output"

    def __init__(self, model: Any, name: str, input_record: Any, average_loss: bool = True, **kwargs: Any) -> None:
        super().__init__(model, name, input_record, **kwargs)
        self._require_fields(*self._fields)
        self.average_loss = average_loss
        self.tags.add(Tags.EXCLUDE_FROM_PREDICTION)
        self.output_schema = self._floats(name=self._output_name)

    def _terms(self, net: core.Net, record: Any) -> Any:
        raise NotImplementedError

    def _weighted(self, net: core.Net, terms: Any) -> Any:
        if "weight" not in self.input_record:
            return terms
        return net.Mul([terms, net.FlattenToVec(_given(net, self.input_record.weight))])

    def add_ops(self, net: core.Net) -> None:
        net.SumElements(self._terms(net, self.input_record), self.output_schema(), average=self.average_loss)


class BatchMSELoss(_Loss):
    """The mean of half the squared distance between `prediction` and `label`."""

    def __init__(self, model: Any, input_record: Any, name: str = "batch_mse_loss", **kwargs: Any) -> None:
        super().__init__(model, name, input_record, **kwargs)

    def _terms(self, net: core.Net, record: Any) -> Any:
        pair = [_matrix(net, _given(net, record.label)), _matrix(net, record.prediction())]
        return self._weighted(net, net.SquaredL2Distance(pair))


class BatchHuberLoss(_Loss):
    """Quadratic in the distance between `prediction` and `label` up to `delta`, and linear beyond."""

    def __init__(
        self, model: Any, input_record: Any, name: str = "batch_huber_loss", delta: float = 1.0, **kwargs: Any
    ) -> None:
        super().__init__(model, name, input_record, **kwargs)
        self._require(delta > 0, f"delta is {delta}, but must be positive")
        self._delta = float(delta)

    def _terms(self, net: core.Net, record: Any) -> Any:
        distance = net.L1Distance([_matrix(net, _given(net, record.label)), _matrix(net, record.prediction())])
        near = net.Clip(distance, max=self._delta)
        return self._weighted(net, net.Mul([near, net.Sub([distance, net.Scale(near, scale=0.5)])]))


class BatchSigmoidCrossEntropyLoss(_Loss):
    """For many binary labels at once. `prediction` holds logits."""

    _output_name = "loss"

    def __init__(
        self, model: Any, input_record: Any, name: str = "batch_sigmoid_cross_entropy_loss", **kwargs: Any
    ) -> None:
        super().__init__(model, name, input_record, **kwargs)
        shapes = [self._row_shape(input_record[field]) for field in self._fields]
        self._require(shapes[0] == shapes[1], f"label and prediction have rows of the shapes {shapes}, which differ")

    def _terms(self, net: core.Net, record: Any) -> Any:
        return net.SigmoidCrossEntropyWithLogits([record.prediction(), record.label()])


class BatchLRLoss(_Loss):
    """Logistic regression of `label` on `logit`. With the field `log_variance`, uncertain examples count less.

    `jsd_weight` mixes in the Jensen-Shannon divergence, and `homotopy_weighting` does so more and more. `focal_gamma`
    stresses hard examples. Each run multiplies the loss by `task_gamma` once more, down to `task_gamma_lb`.
    """

    _fields = ("label", "logit")

    def __init__(
        self,
        model: Any,
        input_record: Any,
        name: str = "batch_lr_loss",
        average_loss: bool = True,
        jsd_weight: float = 0.0,
        pos_label_target: float = 1.0,
        neg_label_target: float = 0.0,
        homotopy_weighting: bool = False,
        log_D_trick: bool = False,
        unjoined_lr_loss: bool = False,
        uncertainty_penalty: float = 1.0,
        focal_gamma: float = 0.0,
        stop_grad_in_focal_factor: bool = False,
        task_gamma: float = 1.0,
        task_gamma_lb: float = 0.1,
        **kwargs: Any,
    ) -> None:
        super().__init__(model, name, input_record, average_loss, **kwargs)
        self._require(0 <= jsd_weight <= 1, f"jsd_weight is {jsd_weight}, but must be between 0 and 1")
        self._targets = (float(neg_label_target), float(pos_label_target))
        self._require(
            0 <= neg_label_target <= pos_label_target <= 1, f"the targets {self._targets} must rise in [0, 1]"
        )
        self._require(not (log_D_trick and unjoined_lr_loss), "choose one of log_D_trick and unjoined_lr_loss")
        self._variant = {"log_D_trick": log_D_trick, "unjoined_lr_loss": unjoined_lr_loss}
        self.jsd_weight = jsd_weight
        self.uncertainty_penalty = float(uncertainty_penalty)
        self.focal_gamma = float(focal_gamma)
        self.stop_grad_in_focal_factor = stop_grad_in_focal_factor
        self.task_gamma = float(task_gamma)
        self.task_gamma_lb = float(task_gamma_lb)
        self._counter = self._iteration_counter() if homotopy_weighting else None
        self._decay = self._state("task_gamma_cur", [1], constant(1.0)) if task_gamma != 1 else None

    def _probability(self, net: core.Net, record: Any) -> Any:
        return _vector(net, record.prediction) if "prediction" in record else net.Sigmoid(_vector(net, record.logit))

    def _focus(self, net: core.Net, probability: Any, label: Any) -> Any:
        """The chance of a wrong guess, to the power `focal_gamma`."""
        miss = net.Sub([net.Add([probability, label]), net.Scale(net.Mul([probability, label]), scale=2.0)])
        factor = net.Pow(miss, exponent=self.focal_gamma)
        return net.StopGradient(factor) if self.stop_grad_in_focal_factor else factor

    def _mix(self, net: core.Net, entropy: Any, divergence: Any) -> Any:
        if self._counter is None:
            kept = net.Const(1 - self.jsd_weight, dtype=np.float32)
        else:
            iteration = net.AtomicIter(self._counter, self._counter[1])
            kept = net.StopGradient(net.LearningRate(iteration, base_lr=1.0, policy="inv", gamma=1e-6, power=0.1))
        return net.Add([divergence, net.Mul([net.Sub([entropy, divergence]), kept])])

    def _terms(self, net: core.Net, record: Any) -> Any:
        label = net.FlattenToVec(_given(net, record.label))
        if self._targets != (0, 1):
            low, high = self._targets
            label = net.StopGradient(net.StumpFunc(label, threshold=0.5, low_value=low, high_value=high))
        terms = net.SigmoidCrossEntropyWithLogits([_matrix(net, record.logit()), _matrix(net, label)], **self._variant)
        if self.focal_gamma:
            terms = net.Mul([terms, self._focus(net, self._probability(net, record), label)])
        if self._decay is not None:
            net.Scale(self._decay, self._decay, scale=self.task_gamma)
            terms = net.Mul([terms, net.StopGradient(net.Clip(self._decay, min=self.task_gamma_lb))])
        if self.jsd_weight or self._counter:
            terms = self._mix(net, terms, net.BernoulliJSD([self._probability(net, record), label]))
        if "log_variance" in record:
            own_type = schema.data_type_for_dtype(record.log_variance.dtype)
            log_variance = net.Cast(_vector(net, record.log_variance), to=core.DataType.FLOAT, from_type=own_type)
            # The exponential of more than 88 is infinite in float32.
            precision = net.Exp(net.Clip(net.Negative(log_variance), max=88.0))
            penalty = net.Scale(log_variance, scale=self.uncertainty_penalty)
            terms = net.Scale(net.Add([net.Mul([precision, terms]), penalty]), scale=0.5)
        return self._weighted(net, terms)


class _Ranking(_Loss):
    """Compares each example's `pos_prediction` with each in its list `neg_prediction`."""

    _fields = ("pos_prediction", "neg_prediction")

    def _gaps(self, net: core.Net, record: Any) -> Any:
        negatives = record.neg_prediction
        positives = net.LengthsTile([_vector(net, record.pos_prediction), negatives.lengths()])
        return net.Sub([_vector(net, negatives.items), positives])


class MarginRankLoss(_Ranking):
    """The sum, or the mean, of how far negatives come within `margin` of their positive."""

    def __init__(
        self,
        model: Any,
        input_record: Any,
        name: str = "margin_rank_loss",
        margin: float = 0.1,
        average_loss: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(model, name, input_record, average_loss, **kwargs)
        self._require(margin >= 0, f"margin is {margin}, but must not be negative")
        self._margin = float(margin)

    def _terms(self, net: core.Net, record: Any) -> Any:
        return net.Relu(net.Add([self._gaps(net, record), net.Const(self._margin)]))


class BPRLoss(_Ranking):
    """Bayesian personalised ranking: the sum of `softplus(negative - positive)`."""

    def __init__(self, model: Any, input_record: Any, name: str = "bpr_loss", **kwargs: Any) -> None:
        super().__init__(model, name, input_record, False, **kwargs)

    def _terms(self, net: core.Net, record: Any) -> Any:
        return net.Softplus(self._gaps(net, record))


class BatchSoftmaxLoss(ModelLayer):
    """Gives the `softmax` of `prediction` and its `loss`. `label` is a class, or with `label_prob` a distribution.

    Row `k` of `label_smoothing_matrix` is the distribution that stands for class `k`.
    """

    def __init__(
        self,
        model: Any,
        input_record: Any,
        name: str = "batch_softmax_loss",
        label_smoothing_matrix: Any = None,
        label_prob: bool = False,
        scale: float = 1.0,
        average_by_batch_size: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(model, name, input_record, **kwargs)
        self._require_fields("label", "prediction")
        self.label_prob = label_prob
        self._settings = {"scale": float(scale), "average_by_batch_size": average_by_batch_size}
        self._smoothing = None
        if label_smoothing_matrix is not None:
            self._smoothing = model.add_global_constant(f"{self.name}_smoothing", label_smoothing_matrix, np.float32)
        softmax = self._floats(self._row_shape(input_record.prediction), "softmax")
        self.output_schema = schema.Struct(("softmax", softmax), ("loss", self._floats(name="loss")))

    def _labels(self, net: core.Net) -> Any:
        label = self.input_record.label
        if self.label_prob:
            return _given(net, label) if self._smoothing is None else net.MatMul([_given(net, label), self._smoothing])
        if self._smoothing is None:
            return net.FlattenToVec(net.Cast(label(), to=core.DataType.INT32))
        return _smooth_classes(net, label(), self._smoothing)

    def add_ops(self, net: core.Net) -> None:
        record = self.input_record
        weights = [net.FlattenToVec(_given(net, record.weight))] if "weight" in record else []
        is_distribution = self.label_prob or self._smoothing is not None
        inputs = [record.prediction(), self._labels(net), *weights]
        net.SoftmaxWithLoss(inputs, self.output_schema.field_blobs(), label_prob=is_distribution, **self._settings)


class LabelSmooth(ModelLayer):
    """Replaces each class by its row of a square `smooth_matrix`, or a binary label by one of two numbers."""

    def __init__(self, model: Any, label: Any, smooth_matrix: Any, name: str = "label_smooth", **kwargs: Any) -> None:
        super().__init__(model, name, label, **kwargs)
        values = np.asarray(smooth_matrix, np.float32)
        self._targets = values.ravel().tolist() if values.size == 2 else None
        classes = int(np.sqrt(values.size))
        self._require(
            self._targets or classes**2 == values.size, f"smooth_matrix is {values.shape}, which is not square"
        )
        if self._targets is None:
            self._matrix = model.add_global_constant(f"{self.name}_matrix", values.reshape(classes, classes))
        self.output_schema = self._floats([classes], "smoothed_label")

    def add_ops(self, net: core.Net) -> None:
        if self._targets is None:
            smooth = _smooth_classes(net, self.input_record(), self._matrix)
        else:
            low, high = self._targets
            smooth = net.StumpFunc(_given(net, self.input_record), threshold=0.5, low_value=low, high_value=high)
        net.StopGradient(smooth, self.output_schema())
