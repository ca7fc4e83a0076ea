"""Translates a Caffe 1 model into a Caffe2 net and its weights. Caffe need not be installed.

As a program, it writes the init net and the predict net of a `.prototxt` and a `.caffemodel`.
"""

import argparse
import copy
import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from caffe2.proto import caffe2_pb2
from caffe2.python import core, utils
from demitasse import _native

_Translator = Callable[..., tuple[Any, Iterable[Any]]]

# The type of the operator that holds the place of a layer which a registered function translates.
_CUSTOM_LAYER = "CaffeLayer"
_TRAINING_PHASE = 0


def _layers(net: Any) -> list[Any]:
    return [*net.layers, *net.layer]


def _text_of(net: Any) -> str:
    """The text of a `.prototxt`, from its path or from Caffe's `NetParameter`."""
    if isinstance(net, str | os.PathLike):
        return Path(net).read_text(encoding="utf-8-sig")
    bare = copy.deepcopy(net)
    for layer in _layers(bare):
        del layer.blobs[:]
    return str(bare)


def _bytes_of(net: Any) -> bytes:
    """The bytes of a `.caffemodel`, from its path or from Caffe's `NetParameter`."""
    return Path(net).read_bytes() if isinstance(net, str | os.PathLike) else bytes(net.SerializeToString())


class TranslatorRegistry:
    """The functions that translate types of layer which are not built in, or that replace a built-in rule."""

    registry_: ClassVar[dict[str, _Translator]] = {}

    @classmethod
    def Register(cls, op_name: str) -> Callable[[_Translator], _Translator]:
        """A decorator for `function(layer, pretrained_blobs, is_test, **kwargs)`.

        The function returns one operator or a list, and a list of `TensorProto` weights. It gets Caffe's own message
        for the layer, so the nets must be given as such messages too.
        """

        def keep(function: _Translator) -> _Translator:
            cls.registry_[op_name] = function
            return function

        return keep

    @classmethod
    def TranslateLayer(
        cls, layer: Any, pretrained_blobs: Sequence[Any], is_test: bool, **kwargs: Any
    ) -> tuple[list[Any], list[Any]]:
        """The operators and the weights that the registered function makes of a layer."""
        if layer.type not in cls.registry_:
            raise KeyError(f'no function is registered for the layer "{layer.name}" of the type "{layer.type}"')
        made, weights = cls.registry_[layer.type](layer, pretrained_blobs, is_test, **kwargs)
        operators = [made] if isinstance(made, caffe2_pb2.OperatorDef) else list(made or ())
        return operators, list(weights)

    @classmethod
    def TranslateModel(
        cls,
        caffe_net: Any,
        pretrained_net: Any,
        is_test: bool = False,
        net_state: Any = None,
        remove_legacy_pad: bool = False,
        input_dims: Sequence[int] | None = None,
    ) -> tuple[caffe2_pb2.NetDef, caffe2_pb2.TensorProtos]:
        """Returns the net and its weights. Each argument net is a path, or Caffe's `NetParameter`.

        `remove_legacy_pad` gives poolings explicit pads. Those hold for every size of image, so `input_dims` is not
        needed.
        """
        state = (False, 0, []) if net_state is None else _state_fields(net_state)
        serialized, arrays = _native.translate_caffe(
            _text_of(caffe_net), _bytes_of(pretrained_net), state, is_test, remove_legacy_pad, list(cls.registry_)
        )
        draft = caffe2_pb2.NetDef.FromString(serialized)
        net = caffe2_pb2.NetDef(name=draft.name, external_output=draft.external_output)
        weights = caffe2_pb2.TensorProtos()
        weights.protos.extend(utils.NumpyArrayToCaffe2Tensor(np.asarray(array), name) for name, array in arrays)
        built_in = {name for name, _ in arrays}
        for operator in draft.op:
            if operator.type != _CUSTOM_LAYER:
                net.op.append(operator)
                continue
            layer, blobs = _layer_and_blobs(caffe_net, pretrained_net, operator.arg[0].i)
            operators, own = cls.TranslateLayer(
                layer, blobs, is_test, net=net, net_params=weights, input_dims=input_dims
            )
            net.op.extend(operators)
            weights.protos.extend(own)
        net.external_input.extend(name for name in draft.external_input if name not in built_in)
        net.external_input.extend(weight.name for weight in weights.protos)
        return net, weights


def _state_fields(state: Any) -> tuple[bool, int, list[str]]:
    return state.phase == _TRAINING_PHASE, state.level, list(state.stage)


def _layer_and_blobs(caffe_net: Any, pretrained_net: Any, index: int) -> tuple[Any, list[Any]]:
    if isinstance(caffe_net, str | os.PathLike) or isinstance(pretrained_net, str | os.PathLike):
        raise TypeError("a registered function needs Caffe's messages for both nets, but a path was given")
    layer = _layers(caffe_net)[index]
    twins = (twin for twin in _layers(pretrained_net) if twin.name == layer.name)
    return layer, [utils.CaffeBlobToNumpyArray(blob) for twin in twins for blob in twin.blobs]


def TranslateModel(*args: Any, **kwargs: Any) -> tuple[caffe2_pb2.NetDef, caffe2_pb2.TensorProtos]:
    """See `TranslatorRegistry.TranslateModel`."""
    return TranslatorRegistry.TranslateModel(*args, **kwargs)


def ConvertTensorProtosToInitNet(net_params: caffe2_pb2.TensorProtos, input_name: str) -> caffe2_pb2.NetDef:
    """An init net that fills the weights, and the input with a single zero."""
    fills = {"float32": "GivenTensorFill", "int32": "GivenTensorIntFill", "int64": "GivenTensorInt64Fill"}
    net = caffe2_pb2.NetDef()
    for weight in net_params.protos:
        array = utils.Caffe2TensorToNumpyArray(weight)
        if array.dtype.name not in fills:
            raise RuntimeError(f'the weight "{weight.name}" is {array.dtype}, but one of {list(fills)} is wanted')
        fill = core.CreateOperator(fills[array.dtype.name], [], [weight.name], shape=array.shape, values=array.ravel())
        net.op.append(fill)
    net.op.append(core.CreateOperator("ConstantFill", [], [input_name], shape=[1]))
    return net


def BaseTranslate(layer: Any, caffe2_type: str) -> caffe2_pb2.OperatorDef:
    """An operator that reads a layer's bottoms and writes its tops."""
    return caffe2_pb2.OperatorDef(type=caffe2_type, input=layer.bottom, output=layer.top)


def AddArgument(op: caffe2_pb2.OperatorDef, key: str, value: Any) -> None:
    op.arg.append(utils.MakeArgument(key, value))


def _main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prototext", help="the .prototxt with the layers")
    parser.add_argument("caffemodel", help="the .caffemodel with the weights")
    parser.add_argument("--init_net", default="init_net.pb", help="where to write the init net")
    parser.add_argument("--predict_net", default="predict_net.pb", help="where to write the predict net")
    parser.add_argument("--remove_legacy_pad", action="store_true", help="give poolings explicit pads")
    parser.add_argument("--input_dims", nargs="+", type=int, help="not needed: the nets take any size")
    options = parser.parse_args()
    try:
        net, weights = TranslateModel(
            options.prototext, options.caffemodel, is_test=True, remove_legacy_pad=options.remove_legacy_pad
        )
    except (OSError, RuntimeError, UnicodeDecodeError) as error:
        parser.exit(1, f"error: {options.prototext} with {options.caffemodel}: {error}\n")
    Path(options.init_net).write_bytes(ConvertTensorProtosToInitNet(weights, net.external_input[0]).SerializeToString())
    Path(options.predict_net).write_bytes(net.SerializeToString())
    Path(f"{options.predict_net}txt").write_text(str(net))


if __name__ == "__main__":
    _main()
