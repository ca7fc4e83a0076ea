"""Limiting gradients before an optimizer uses them."""

from collections.abc import Iterable, Mapping
from typing import Any

from caffe2.python import core
from caffe2.python.modeling.net_modifier import NetModifier


class GradientClipping(NetModifier):
    """Clips each dense gradient in place, `"by_value"` or `"by_norm"`.

    With `use_parameter_norm`, the threshold is a share of the parameter's own norm.
    """

    L1_NORM, L2_NORM = CLIP_GRADIENT_NORM_TYPES = "l1_norm", "l2_norm"
    BY_NORM, BY_VALUE = GRAD_CLIP_METHODS = "by_norm", "by_value"

    def __init__(
        self,
        grad_clip_method: str,
        clip_norm_type: str = "l2_norm",
        clip_threshold: float = 0.1,
        use_parameter_norm: bool = False,
        compute_norm_ratio: bool = False,
        clip_max: float = 1,
        clip_min: float = -1,
        blobs_to_include: Iterable[Any] | None = None,
        blobs_to_exclude: Iterable[Any] | None = None,
    ) -> None:
        assert grad_clip_method in self.GRAD_CLIP_METHODS, f"{grad_clip_method!r} is none of {self.GRAD_CLIP_METHODS}"
        norms = self.CLIP_GRADIENT_NORM_TYPES
        assert clip_norm_type in (*norms, None), f"{clip_norm_type!r} is none of {norms}"
        self.grad_clip_method, self.clip_norm_type = grad_clip_method, clip_norm_type
        self.clip_threshold, self.clip_max, self.clip_min = float(clip_threshold), float(clip_max), float(clip_min)
        self.use_parameter_norm, self.compute_norm_ratio = use_parameter_norm, compute_norm_ratio
        self.blobs_to_include, self.blobs_to_exclude = blobs_to_include, blobs_to_exclude

    def _norm(self, net: core.Net, blob: Any) -> Any:
        p = 1 if self.clip_norm_type == self.L1_NORM else 2
        total = net.LpNorm([blob], net.NextScopedBlob(f"{blob}_l{p}_norm"), p=p)
        return total if p == 1 else net.Pow([total], exponent=0.5)

    def _clip(self, net: core.Net, param: core.BlobReference, gradient: Any) -> None:
        if self.grad_clip_method == self.BY_VALUE:
            net.Clip([gradient], [gradient], max=self.clip_max, min=self.clip_min)
            return
        norms = [self._norm(net, blob) for blob in ([gradient, param] if self.use_parameter_norm else [gradient])]
        if self.use_parameter_norm and self.compute_norm_ratio:
            net.Div(norms, [net.NextScopedBlob(f"{param}_norm_ratio")])
        net.ClipTensorByScaling([gradient, *norms], [gradient], threshold=self.clip_threshold)

    def modify_net(
        self,
        net: core.Net,
        init_net: core.Net | None = None,
        grad_map: Mapping[Any, Any] | None = None,
        blob_to_device: Mapping[str, Any] | None = None,
        modify_output_record: bool = False,
    ) -> None:
        assert grad_map is not None, "gradient clipping needs grad_map"
        gradients = {str(param): gradient for param, gradient in grad_map.items()}
        excluded = set(map(str, self.blobs_to_exclude or []))
        for name in gradients if self.blobs_to_include is None else map(str, self.blobs_to_include):
            if name not in gradients:
                raise ValueError(f'"{name}" is to be clipped, but grad_map has no gradient for it')
            if name not in excluded and not isinstance(gradients[name], core.GradientSlice):
                with core.DeviceScope((blob_to_device or {}).get(str(gradients[name])) or core.DeviceOption(0)):
                    self._clip(net, core.BlobReference(name), gradients[name])
