"""Reading and editing a `MetaNetDef`, whose lists of keys and values stand for maps."""

from collections.abc import Iterable
from typing import Any

from caffe2.proto import caffe2_pb2
from caffe2.proto.metanet_pb2 import MetaNetDef
from caffe2.python import core, scope


def get_comp_name(string: str, name: str | None) -> str:
    return f"{string}_{name}" if name else string


def to_first_match_dict(kv_list: Iterable[Any]) -> dict[str, Any]:
    first: dict[str, Any] = {}
    for entry in kv_list:
        first.setdefault(entry.key, entry.value)
    return first


def GetNet(meta_net_def: MetaNetDef, key: str) -> Any:
    return to_first_match_dict(meta_net_def.nets).get(key)


def GetPlan(meta_net_def: MetaNetDef, key: str) -> Any:
    return to_first_match_dict(meta_net_def.plans).get(key)


GetNetOriginal, GetPlanOriginal = GetNet, GetPlan


def GetBlobs(meta_net_def: MetaNetDef, key: str) -> Any:
    return to_first_match_dict(meta_net_def.blobs).get(key, [])


def GetBlobsByTypePrefix(meta_net_def: MetaNetDef, blob_type_prefix: str) -> list[str]:
    lists = [entry.value for entry in meta_net_def.blobs if entry.key.startswith(blob_type_prefix)]
    return list(dict.fromkeys(name for names in lists for name in names))


def GetBlobsOrder(meta_net_def: MetaNetDef) -> Any:
    return meta_net_def.blobsOrder


def GetApplicationSpecificInfoDict(meta_net_def: MetaNetDef) -> dict[str, str]:
    return to_first_match_dict(meta_net_def.applicationSpecificInfo)


def GetApplicationSpecificInfo(meta_net_def: MetaNetDef, key: str) -> str | None:
    return GetApplicationSpecificInfoDict(meta_net_def).get(key)


def GetArgumentByName(net_def: caffe2_pb2.NetDef, arg_name: str) -> Any:
    return next((argument for argument in net_def.arg if argument.name == arg_name), None)


def AddNet(meta_net_def: MetaNetDef, net_name: str, net_def: caffe2_pb2.NetDef) -> None:
    meta_net_def.nets.add(key=net_name, value=net_def)


def AddPlan(meta_net_def: MetaNetDef, plan_name: str, plan_def: caffe2_pb2.PlanDef) -> None:
    meta_net_def.plans.add(key=plan_name, value=plan_def)


def AddBlobs(meta_net_def: MetaNetDef, blob_name: str, blob_def: Iterable[str]) -> None:
    if blob_name not in to_first_match_dict(meta_net_def.blobs):
        meta_net_def.blobs.add(key=blob_name)
    GetBlobs(meta_net_def, blob_name).extend(blob_def)


def ReplaceBlobs(meta_net_def: MetaNetDef, blob_name: str, blob_def: Iterable[str]) -> None:
    lists = to_first_match_dict(meta_net_def.blobs)
    assert blob_name in lists, f'there is no list of blobs "{blob_name}", only {list(lists)}'
    lists[blob_name][:] = blob_def


def SetBlobsOrder(meta_net_def: MetaNetDef, blobs_order: Iterable[str]) -> None:
    meta_net_def.blobsOrder.extend(blobs_order)


def SetPreLoadBlobs(meta_net_def: MetaNetDef, pre_load_blobs: Iterable[str]) -> None:
    meta_net_def.preLoadBlobs.extend(pre_load_blobs)


def SetRequestOnlyEmbeddings(meta_net_def: MetaNetDef, request_only_embeddings: Iterable[str]) -> None:
    meta_net_def.requestOnlyEmbeddings.extend(request_only_embeddings)


def SetTensorBoundShapes(meta_net_def: MetaNetDef, tensor_bound_shapes: Any) -> None:
    meta_net_def.tensorBoundShapes.CopyFrom(tensor_bound_shapes)


def SetAOTConfig(meta_net_def: MetaNetDef, aot_config: Any) -> None:
    meta_net_def.aotConfig.CopyFrom(aot_config)


def AddModelIdArg(meta_net_def: Any, net_def: caffe2_pb2.NetDef) -> None:
    """Gives a net the `model_id` of an export's predict net, if that has one."""
    if source := GetArgumentByName(meta_net_def.predict_net, "model_id"):
        (GetArgumentByName(net_def, "model_id") or net_def.arg.add()).CopyFrom(source)


def create_predict_net(predictor_export_meta: Any) -> caffe2_pb2.NetDef:
    """The export's operators, with its inputs, parameters and outputs declared."""
    export, source = predictor_export_meta, predictor_export_meta.predict_net
    return caffe2_pb2.NetDef(
        name=core.Net(source.name or "predict").Name(),
        op=source.op,
        arg=source.arg,
        partition_info=source.partition_info,
        external_input=[*export.inputs, *export.parameters],
        external_output=export.outputs,
        type=export.net_type,
        num_workers=export.num_workers,
    )


def create_predict_init_net(ws: Any, predictor_export_meta: Any) -> caffe2_pb2.NetDef:
    """A net that fills the inputs and outputs with zeros, in the shapes that the export or else the workspace has."""
    export, net = predictor_export_meta, core.Net("predict-init")
    shapes = {str(name): shape for name, shape in export.shapes.items()}
    with scope.EmptyDeviceScope(), scope.EmptyNameScope():
        for name in [*export.inputs, *export.outputs]:
            if name not in shapes and not ws.has_blob(name):
                raise ValueError(f'the shape of "{name}" is not known; give it in `shapes`, or run the net first')
            net.ConstantFill([], name, shape=shapes[name] if name in shapes else ws.fetch_blob(name).shape, value=0.0)
            net.Proto().external_input.append(name)
    if export.extra_init_net:
        net.AppendNet(export.extra_init_net)
    AddModelIdArg(export, net.Proto())
    return net.Proto()
