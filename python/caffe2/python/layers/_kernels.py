"""Random features, whose inner products approximate a kernel."""

import math
from typing import Any

import numpy as np

from caffe2.python import core, schema
from caffe2.python.layers.layers import Initializer, ModelLayer, uniform


def _gaussian(deviation: float) -> Initializer:
    return "GaussianFill", {"mean": 0.0, "std": float(deviation)}


class RandomFourierFeatures(ModelLayer):
    """`sqrt(2 / output_dims) * cos(w x + b)` with fixed `w` and `b`, for a Gaussian kernel of the width `sigma`."""

    def __init__(
        self,
        model: Any,
        input_record: Any,
        output_dims: int,
        sigma: float,
        w_init: Initializer | None = None,
        b_init: Initializer | None = None,
        name: str = "random_fourier_features",
        **kwargs: Any,
    ) -> None:
        super().__init__(model, name, input_record, **kwargs)
        (width,) = self._row_shape(input_record, 1)
        self._require(
            sigma > 0 and output_dims > 0, f"sigma and output_dims are {sigma} and {output_dims}, not positive"
        )
        self.output_dims = output_dims
        self.w = self._state("w", [output_dims, width], w_init or _gaussian(1 / sigma))
        self.b = self._state("b", [output_dims], b_init or ("UniformFill", {"min": 0.0, "max": math.tau}))
        self.output_schema = self._floats([output_dims])

    def add_ops(self, net: core.Net) -> None:
        waves = net.Cos(net.FC([self.input_record(), self.w, self.b]))
        net.Scale(waves, self.output_schema(), scale=math.sqrt(2 / self.output_dims))


class ArcCosineFeatureMap(ModelLayer):
    """`relu(w x + b) ** s` with fixed `w` and `b`, where the step of `s = 0` is smoothed.

    With `set_weight_as_global_constant`, they are drawn now, and are constants of the model.
    """

    def __init__(
        self,
        model: Any,
        input_record: Any,
        output_dims: int,
        s: int = 1,
        scale: float = 1.0,
        weight_init: Initializer | None = None,
        bias_init: Initializer | None = None,
        weight_optim: Any = None,
        bias_optim: Any = None,
        set_weight_as_global_constant: bool = False,
        initialize_output_schema: bool = True,
        name: str = "arc_cosine_feature_map",
        **kwargs: Any,
    ) -> None:
        super().__init__(model, name, input_record, **kwargs)
        (width,) = self._row_shape(input_record, 1)
        self._require(isinstance(s, int) and s >= 0, f"s is {s!r}, but a whole number is wanted")
        self._require(
            scale > 0 and output_dims > 0, f"scale and output_dims are {scale} and {output_dims}, not positive"
        )
        self.s = s
        deviation = scale / math.sqrt(width)
        if set_weight_as_global_constant:
            weights = np.random.normal(0, deviation, [output_dims, width])
            bias = np.random.uniform(-deviation / 2, deviation / 2, output_dims)
            self.random_w = model.add_global_constant(f"{self.name}_fixed_rand_W", weights)
            self.random_b = model.add_global_constant(f"{self.name}_fixed_rand_b", bias)
        else:
            self.random_w = self._state("random_w", [output_dims, width], weight_init or _gaussian(deviation))
            self.random_b = self._state("random_b", [output_dims], bias_init or uniform(deviation / 2))
        if initialize_output_schema:
            self.output_schema = self._floats([output_dims])

    def _add_features(self, net: core.Net, output: Any) -> Any:
        projected = net.FC([self.input_record(), self.random_w, self.random_b])
        if self.s <= 1:
            return net.Relu(projected if self.s else net.Softsign(projected), output)
        return net.Mul([net.Relu(projected), net.Pow(projected, exponent=float(self.s - 1))], output)

    def add_ops(self, net: core.Net) -> None:
        self._add_features(net, self.output_schema())


class SemiRandomFeatures(ArcCosineFeatureMap):
    """Gives arc-cosine features as `random`, and their product with a trained linear layer as `full`.

    The input is one column, or the output of such a layer.
    """

    def __init__(
        self,
        model: Any,
        input_record: Any,
        output_dims: int,
        s: int = 1,
        scale_random: float = 1.0,
        scale_learned: float = 1.0,
        weight_init_random: Initializer | None = None,
        bias_init_random: Initializer | None = None,
        weight_init_learned: Initializer | None = None,
        bias_init_learned: Initializer | None = None,
        weight_optim: Any = None,
        bias_optim: Any = None,
        set_weight_as_global_constant: bool = False,
        name: str = "semi_random_features",
        **kwargs: Any,
    ) -> None:
        is_pair = isinstance(input_record, schema.Struct)
        self._full, random = (input_record["full"], input_record["random"]) if is_pair else (input_record,) * 2
        kwargs |= {"set_weight_as_global_constant": set_weight_as_global_constant, "initialize_output_schema": False}
        fills = (weight_init_random, bias_init_random)
        super().__init__(model, random, output_dims, s, scale_random, *fills, name=name, **kwargs)
        (width,) = self._row_shape(self._full, 1)
        deviation = scale_learned / math.sqrt(width)
        weight_init = weight_init_learned or _gaussian(deviation)
        bias_init = bias_init_learned or uniform(deviation / 2)
        self.learned_w = self.create_param("learned_w", [output_dims, width], weight_init, weight_optim)
        self.learned_b = self.create_param("learned_b", [output_dims], bias_init, bias_optim)
        self.output_schema = schema.Struct(*((part, self._floats([output_dims], part)) for part in ("full", "random")))

    def add_ops(self, net: core.Net) -> None:
        learned = net.FC([self._full(), self.learned_w, self.learned_b])
        net.Mul([self._add_features(net, self.output_schema.random()), learned], self.output_schema.full())
