"""Saving a predict net and its weights as one database, and loading it."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from typing import Any, Self

from caffe2.proto import caffe2_pb2
from caffe2.proto.metanet_pb2 import MetaNetDef
from caffe2.python import core, scope, workspace
from caffe2.python import predictor_constants as predictor_constants
from caffe2.python.predictor import predictor_py_utils as utils
from caffe2.python.predictor._statistics import with_running_statistics


@dataclasses.dataclass
class PredictorExportMeta:
    """What to export. `name` tells several models in one database apart.

    The running statistics of the net's batch norms join the `parameters`, whether they are listed or not.
    """

    predict_net: Any
    parameters: Sequence[Any]
    inputs: Sequence[Any]
    outputs: Sequence[Any]
    shapes: Mapping[Any, Sequence[int]] | None = None
    name: str = ""
    extra_init_net: core.Net | None = None
    global_init_net: core.Net | None = None
    net_type: str | None = None
    num_workers: int | None = None
    trainer_prefix: str | None = None

    def __post_init__(self) -> None:
        if isinstance(self.predict_net, core.Net | core.Plan):
            self.predict_net = self.predict_net.Proto()
        self.inputs, self.outputs, self.parameters = (
            list(map(str, blobs)) for blobs in (self.inputs, self.outputs, self.parameters)
        )
        self.shapes = self.shapes or {}
        assert len(set(self.inputs)) == len(self.inputs), f"the inputs {self.inputs} name a blob twice"
        both = sorted({*self.inputs, *self.outputs}.intersection(self.parameters))
        assert not both, f"{both} cannot be both parameters and inputs or outputs"
        if not isinstance(self.predict_net, caffe2_pb2.PlanDef):
            self.parameters = with_running_statistics(self.predict_net, self.parameters, self.inputs)

    def _replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)

    def _key(self, role: str) -> str:
        return utils.get_comp_name(role, self.name)

    def inputs_name(self) -> str:
        return self._key(predictor_constants.INPUTS_BLOB_TYPE)

    def outputs_name(self) -> str:
        return self._key(predictor_constants.OUTPUTS_BLOB_TYPE)

    def parameters_name(self) -> str:
        return self._key(predictor_constants.PARAMETERS_BLOB_TYPE)

    def global_init_name(self) -> str:
        return self._key(predictor_constants.GLOBAL_INIT_NET_TYPE)

    def predict_init_name(self) -> str:
        return self._key(predictor_constants.PREDICT_INIT_NET_TYPE)

    def predict_net_name(self) -> str:
        return self._key(predictor_constants.PREDICT_NET_TYPE)

    def train_init_plan_name(self) -> str:
        return "_".join(filter(None, [self.trainer_prefix, self._key(predictor_constants.TRAIN_INIT_PLAN_TYPE)]))

    def train_plan_name(self) -> str:
        return "_".join(filter(None, [self.trainer_prefix, self._key(predictor_constants.TRAIN_PLAN_TYPE)]))


def get_predictor_exporter_helper(submodelNetName: str) -> PredictorExportMeta:
    """An empty export, for the names of a model's parts."""
    return PredictorExportMeta(core.Net(submodelNetName), [], [], [], name=submodelNetName)


def _loading_net(export: PredictorExportMeta) -> caffe2_pb2.NetDef:
    net = core.Net("global-init")
    with scope.EmptyNameScope():
        net.Load(net.AddExternalInput(predictor_constants.PREDICTOR_DBREADER), list(export.parameters))
    net.Proto().external_output.extend(export.parameters)
    if export.global_init_net:
        net.AppendNet(export.global_init_net)
    utils.AddModelIdArg(export, net.Proto())
    return net.Proto()


def get_meta_net_def(
    predictor_export_meta: PredictorExportMeta, ws: workspace.Workspace | None = None, db_type: str | None = None
) -> MetaNetDef:
    """The three nets of an export, and the names of its blobs."""
    export = predictor_export_meta
    nets = {
        export.predict_init_name(): utils.create_predict_init_net(ws or workspace.Workspace.current, export),
        export.global_init_name(): _loading_net(export),
        export.predict_net_name(): utils.create_predict_net(export),
    }
    blobs = {
        export.parameters_name(): export.parameters,
        export.inputs_name(): export.inputs,
        export.outputs_name(): export.outputs,
    }
    return MetaNetDef(
        nets=[{"key": key, "value": net} for key, net in nets.items()],
        blobs=[{"key": key, "value": names} for key, names in blobs.items()],
    )


def set_model_info(meta_net_def: MetaNetDef, project_str: str, model_class_str: str, version: str) -> None:
    meta_net_def.modelInfo.MergeFrom(
        caffe2_pb2.ModelInfo(project=project_str, modelClass=model_class_str, version=version)
    )


def _run(kind: str, inputs: Sequence[str], outputs: Sequence[str], **arguments: Any) -> None:
    with scope.EmptyNameScope(), scope.EmptyDeviceScope():
        workspace.RunOperatorOnce(core.CreateOperator(kind, inputs, outputs, **arguments))


def save_to_db(
    db_type: str,
    db_destination: str | os.PathLike[str],
    predictor_export_meta: PredictorExportMeta,
    use_ideep: bool = False,
    **kwargs: Any,
) -> None:
    """Saves the nets and the parameters that the workspace holds. Further arguments are those of `Save`."""
    nets = get_meta_net_def(predictor_export_meta).SerializeToString()
    workspace.FeedBlob(predictor_constants.META_NET_DEF, nets, core.DeviceOption(caffe2_pb2.CPU))
    blobs = [predictor_constants.META_NET_DEF, *predictor_export_meta.parameters]
    _run("Save", blobs, [], db=os.fspath(db_destination), db_type=db_type, absolute_path=True, **kwargs)


def load_from_db(
    filename: str | os.PathLike[str], db_type: str, device_option: caffe2_pb2.DeviceOption | None = None
) -> MetaNetDef:
    """The nets of a database, placed on a device if one is given or in scope. The global init net loads the weights."""
    reader, nets = predictor_constants.PREDICTOR_DBREADER, predictor_constants.META_NET_DEF
    _run("CreateDB", [], [reader], db=os.fspath(filename), db_type=db_type)
    _run("Load", [reader], [nets])
    meta = MetaNetDef.FromString(workspace.FetchBlob(nets))
    if (device := device_option or scope.CurrentDeviceScope()) is not None:
        for operator in (operator for entry in meta.nets for operator in entry.value.op):
            operator.device_option.CopyFrom(device)
    return meta


def prepare_prediction_net(
    filename: str | os.PathLike[str], db_type: str, device_option: caffe2_pb2.DeviceOption | None = None
) -> core.Net:
    """Loads a database's weights into the workspace, and creates its predict net there."""
    meta = load_from_db(filename, db_type, device_option)
    for role in predictor_constants.GLOBAL_INIT_NET_TYPE, predictor_constants.PREDICT_INIT_NET_TYPE:
        workspace.RunNetOnce(utils.GetNet(meta, role))
    net = core.Net(utils.GetNet(meta, predictor_constants.PREDICT_NET_TYPE))
    workspace.CreateNet(net)
    return net
