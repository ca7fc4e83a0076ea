"""The nets of a `LayerModelHelper`. With `include_tags`, a net has only the layers that have one of those tags."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from caffe2.python import core, schema
from caffe2.python.layer_model_helper import LayerModelHelper
from caffe2.python.layers.layers import InstantiationContext
from caffe2.python.layers.tags import Tags

_EXCLUDING_TAGS = {
    InstantiationContext.PREDICTION: Tags.EXCLUDE_FROM_PREDICTION,
    InstantiationContext.EVAL: Tags.EXCLUDE_FROM_EVAL,
    InstantiationContext.TRAINING: Tags.EXCLUDE_FROM_TRAIN,
}
_Tags = Iterable[str] | None


def shrink_output_schema(net: core.Net, out_schema: schema.Field) -> Any:
    """The record without the columns that the net does not define."""
    columns = zip(out_schema.field_names(), out_schema.all_scalars(), strict=True)
    kept = {name: column for name, column in columns if net.BlobIsDefined(column())}
    if len(kept) == len(out_schema.field_names()):
        return out_schema
    parts = [(name, column.dtype, column(), column.metadata) for name, column in kept.items()]
    return schema.from_column_list(*zip(*parts, strict=True)) if parts else schema.Struct()


def _forward(
    model: LayerModelHelper, name: str, context: str, tags: _Tags, init_net: core.Net | None = None
) -> core.Net:
    net = core.Net(name)
    wanted = None if tags is None else set(tags)
    for layer in model.layers:
        if _EXCLUDING_TAGS[context] not in layer.tags and (wanted is None or wanted & layer.tags):
            layer.add_operators(net, init_net, context)
    inputs: Any = model.input_feature_schema
    if context == InstantiationContext.PREDICTION:
        outputs = model.output_schema
    else:
        inputs += model.trainer_extra_schema
        # A net that only trains needs no outputs.
        outputs = schema.Struct() if model._output_schema is None else model.output_schema
        if model.metrics_schema.fields:
            outputs += model.metrics_schema
    net.set_input_record(inputs)
    net.set_output_record(shrink_output_schema(net, outputs))
    return net


def generate_predict_net(model: LayerModelHelper, include_tags: _Tags = None) -> core.Net:
    return _forward(model, "predict_net", InstantiationContext.PREDICTION, include_tags)


def generate_eval_net(model: LayerModelHelper, include_tags: _Tags = None) -> core.Net:
    return _forward(model, "eval_net", InstantiationContext.EVAL, include_tags)


def generate_training_nets_forward_only(
    model: LayerModelHelper, include_tags: _Tags = None
) -> tuple[core.Net, core.Net]:
    """The init net, and the forward pass of training."""
    init_net = model.create_init_net("train_init_net")
    return init_net, _forward(model, "train_net", InstantiationContext.TRAINING, include_tags, init_net)


def _add_penalties(model: LayerModelHelper, net: core.Net, init_net: core.Net) -> list[Any]:
    """Returns the blobs to minimise. The penalties are blobs of this net, so the model does not keep them."""
    own_loss = model._loss
    try:
        model.apply_regularizers_on_loss(net, init_net)
        return list(model.loss.field_blobs()) if model.has_loss() else []
    finally:
        model._loss = own_loss


def generate_training_nets(model: LayerModelHelper, include_tags: _Tags = None) -> tuple[core.Net, core.Net]:
    """The init net, and a net that makes one step of training."""
    init_net, net = generate_training_nets_forward_only(model, include_tags)
    stages: list[Callable[..., None]] = [
        partial(model.apply_post_grad_net_modifiers, modify_output_record=True),
        model.apply_optimizers,
        model.apply_regularizers_after_optimizer,
        partial(model.apply_final_net_modifiers, modify_output_record=True),
    ]
    if losses := _add_penalties(model, net, init_net):
        gradients = net.AddGradientOperators(losses)
        for stage in stages:
            stage(net, init_net, gradients)
    return init_net, net
