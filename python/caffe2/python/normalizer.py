"""Normalizers, which add a normalizing layer to a `LayerModelHelper`: `normalizer(model, record)`."""

from typing import Any


class Normalizer:
    """A subclass defines `_run`."""

    def __call__(self, net: Any, param: Any) -> Any:
        return self._run(net, param)

    def _run(self, layer_model: Any, param: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} does not define _run")


class BatchNormalizer(Normalizer):
    def __init__(self, momentum: float, scale_init_value: float = 1.0) -> None:
        self._settings = {"momentum": float(momentum), "scale_init_value": float(scale_init_value)}

    def _run(self, layer_model: Any, param: Any) -> Any:
        return layer_model.BatchNormalization(param, **self._settings)


class LayerNormalizer(Normalizer):
    def __init__(self, epsilon: float, use_layer_norm_op: bool = True, scale_init_value: float = 1.0) -> None:
        self._settings = {"epsilon": float(epsilon), "scale_init_value": float(scale_init_value)}

    def _run(self, layer_model: Any, param: Any) -> Any:
        return layer_model.LayerNormalization(param, **self._settings)
