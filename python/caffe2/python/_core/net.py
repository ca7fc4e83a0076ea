"""`Net`, which builds a `NetDef` one operator at a time."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np

from caffe2.proto import caffe2_pb2
from caffe2.python import _tracebacks, context, workspace
from caffe2.python._core import cloning
from caffe2.python._core.blob import BlobLike, BlobReference, GradientSlice, ScopedName, blob_name, references
from caffe2.python._core.blob_index import BlobIndex
from caffe2.python._core.gradients import GradientRegistry
from caffe2.python._core.names import UniqueNames
from caffe2.python._core.operator import CreateOperator, remap_input
from caffe2.python._core.python_operator import python_arguments
from caffe2.python._core.registry import REGISTERED_OPERATORS, require_operator
from caffe2.python.utils import MakeArgument
from demitasse import _native

if TYPE_CHECKING:
    from caffe2.python.schema import Field

_FILLS_BY_DTYPE = {"int32": "GivenTensorIntFill", "int64": "GivenTensorInt64Fill", "bool": "GivenTensorBoolFill"}
_SEGMENT_REDUCERS = {"sum": "UnsortedSegmentSum", "mean": "UnsortedSegmentMean"}


class NetNameScope(context.Managed):
    """While one is current, its name goes before the names of new nets."""

    name: str


def _one_or_tuple(blobs: Sequence[BlobReference]) -> Any:
    return blobs[0] if len(blobs) == 1 else tuple(blobs) or None


class Net:
    """A list of operators under construction.

    Every registered operator is a method, `net.Relu(inputs, outputs, **arguments)`, which returns its outputs.
    `outputs` may be a count, or be left out for one, and the names are then made up.
    """

    _net_names_used: ClassVar[UniqueNames] = UniqueNames()

    def __init__(self, name_or_proto: str | caffe2_pb2.NetDef, inplace: bool = False) -> None:
        """Starts an empty net, or continues a copy of a `NetDef` (with `inplace`, that very object).

        The name gets a suffix if another net has it already.
        """
        if isinstance(name_or_proto, str):
            self._net = caffe2_pb2.NetDef(name=name_or_proto)
        elif not isinstance(name_or_proto, caffe2_pb2.NetDef):
            raise TypeError(f"a Net is made from a name or a NetDef, not from {type(name_or_proto).__name__}")
        elif inplace:
            self._net = name_or_proto
        else:
            self._net = caffe2_pb2.NetDef()
            self._net.CopyFrom(name_or_proto)
        self._net.name = Net._net_names_used.claim("/".join(filter(None, [self.current_prefix(), self._net.name])))
        self._index = BlobIndex(self._net)
        self._promised_names: set[str] = set()
        self._next_suffix: dict[tuple[str, str], int] = {}
        self._attributes: defaultdict[str, list[Any]] = defaultdict(list)
        self._input_record: Field | None = None
        self._output_record: Field | None = None

    @staticmethod
    def current_prefix() -> str:
        builder = NetNameScope.current(required=False)
        return builder.name if builder else ""

    def Name(self) -> str:
        return str(self._net.name)

    def __str__(self) -> str:
        return self.Name()

    def Proto(self) -> caffe2_pb2.NetDef:
        """The `NetDef` itself, which may be edited."""
        self._index.distrust()
        return self._net

    def _CheckLookupTables(self) -> None:
        self._index.check()

    # Operators

    def __getattr__(self, op_type: str) -> Callable[..., Any]:
        if op_type.startswith("_"):
            raise AttributeError(op_type)
        require_operator(op_type)
        return functools.partial(self._CreateAndAddToSelf, op_type)

    def __dir__(self) -> list[str]:
        return sorted({*super().__dir__(), *REGISTERED_OPERATORS})

    def _CreateAndAddToSelf(self, op_type: str, inputs: Any, outputs: Any = None, **kwargs: Any) -> Any:
        inputs = references(inputs)
        if outputs is None:
            outputs = self.NextName(op_type)
        elif isinstance(outputs, int):
            outputs = [self.NextName(op_type, position) for position in range(outputs)]
        operator = CreateOperator(op_type, inputs, outputs, **kwargs)
        for name in map(str, inputs):
            if not self._index.defines(name):
                self._net.external_input.append(name)
        _tracebacks.record(self._net.name, len(self._net.op))
        self._net.op.append(operator)
        return _one_or_tuple([BlobReference(name, self) for name in operator.output])

    def extend_ops(self, new_ops: Iterable[caffe2_pb2.OperatorDef]) -> None:
        self._net.op.extend(new_ops)

    _ExtendOps = extend_ops

    def insert_op_at_idx(self, op: caffe2_pb2.OperatorDef, op_idx: int) -> None:
        assert op_idx >= 0, f"cannot insert an operator at position {op_idx}"
        self.Proto().op.insert(op_idx, op)
        _tracebacks.shift(self.Name(), op_idx)

    def reroute_tensor(
        self,
        tensor: BlobLike,
        new_producer: caffe2_pb2.OperatorDef,
        can_modify: Sequence[caffe2_pb2.OperatorDef] | None = None,
    ) -> None:
        """Inserts `new_producer` as early as its inputs allow. The operators in `can_modify` then read its output
        in place of `tensor`."""
        old, new, operators = blob_name(tensor), new_producer.output[0], self.Proto().op
        needed = set(new_producer.input)
        writers = [position for position, operator in enumerate(operators) if needed.intersection(operator.output)]
        for operator in can_modify or []:
            remap_input(operator, {old: new})
        self.insert_op_at_idx(new_producer, writers[-1] + 1 if writers else 0)
        self._net.external_output[:] = [new if name == old else name for name in self._net.external_output]

    def Const(self, array: Any, blob_out: BlobLike | None = None, dtype: Any = None) -> Any:
        """Adds a constant: int32, int64, bool or strings if the values are, and otherwise float32."""
        values = np.asarray(array, dtype)
        is_text = values.dtype.kind in "SUO"
        fill = "GivenTensorStringFill" if is_text else _FILLS_BY_DTYPE.get(values.dtype.name, "GivenTensorFill")
        if fill == "GivenTensorFill":
            values = values.astype(np.float32)
        return self._CreateAndAddToSelf(fill, [], blob_out or 1, shape=values.shape, values=values)

    def LogInfo(self, *msg_or_blobs: Any) -> None:
        """Prints blobs and messages whenever the net runs."""
        for item in msg_or_blobs:
            self.Print(item if isinstance(item, BlobReference) else self.Const(str(item), self.NextName("log")), [])

    def Python(
        self,
        f: Any,
        grad_f: Any = None,
        python_func_type: Any = None,
        pass_workspace: bool = False,
        grad_output_indices: Sequence[int] | None = None,
        grad_input_indices: Sequence[int] | None = None,
    ) -> Callable[..., Any]:
        """Turns `f(inputs, outputs)` into an operator of this net: `net.Python(f)(["x"], ["y"])`.

        `f` may be `(builder, args, kwargs)`, which is pickled into the net and called to make a function for each
        operator created. The indices choose the outputs whose gradients `grad_f` gets, and the inputs it serves.
        """
        return functools.partial(
            self._CreateAndAddToSelf,
            "Python",
            grad_output_indices=grad_output_indices or [],
            grad_input_indices=grad_input_indices or [],
            **python_arguments(f, grad_f, python_func_type, pass_workspace),
        )

    def AddGradientOperators(self, ys: Any, skip: int = 0) -> dict[BlobReference, Any]:
        """Appends the backward pass of all but the first `skip` operators, and maps each blob to its gradient.

        `ys` lists the losses, or maps blobs to the blobs that hold their gradients.
        """
        backward, gradients = GradientRegistry.GetBackwardPass(self._net.op[skip:], ys)
        if workspace.IsImmediate():
            for operator in backward:
                workspace.RunOperatorImmediate(operator)
        self.extend_ops(backward)
        return gradients

    def DeduplicateGradientSlices(self, g: GradientSlice, aggregator: str = "sum") -> GradientSlice:
        """Merges the rows of a sparse gradient that have the same index."""
        if aggregator.lower() not in _SEGMENT_REDUCERS:
            raise ValueError(f'rows are merged by "sum" or "mean", not by "{aggregator}"')
        indices, segments = self.Unique([g.indices], 2, engine="SparseHash")
        return GradientSlice(indices, getattr(self, _SEGMENT_REDUCERS[aggregator.lower()])([g.values, segments], 1))

    # Blobs and their names

    def BlobIsDefined(self, blob: BlobLike) -> bool:
        """Whether the blob is an external input or the output of an operator."""
        return self._index.defines(blob_name(blob))

    def is_external_input(self, blob: BlobLike) -> bool:
        return self._index.is_external(blob_name(blob))

    def UsesBlob(self, blob: BlobLike) -> bool:
        """Whether the blob is an external input or the input of an operator."""
        name = blob_name(blob)
        return self._index.is_external(name) or any(name in operator.input for operator in self._net.op)

    def UsedBlobNames(self) -> set[str]:
        within = (name for operator in self._net.op for name in (*operator.input, *operator.output))
        return {*self._net.external_input, *self._net.external_output, *within}

    def GetBlobRef(self, blob_name: BlobLike) -> BlobReference:
        if not self.BlobIsDefined(blob_name):
            raise KeyError(f'net "{self}" does not define the blob "{blob_name!s}"')
        return BlobReference(blob_name, self)

    def _first_free(self, stem: str, end: str, start: int, is_taken: Callable[[str], bool]) -> str:
        """The first name `stem + number + end` that is free, counting on from the last such search."""
        numbers = itertools.count(self._next_suffix.get((stem, end), start))
        self._next_suffix[stem, end] = number = next(n for n in numbers if not is_taken(f"{stem}{n}{end}"))
        return f"{stem}{number}{end}"

    def NextName(self, prefix: str | None = None, output_id: int | None = None) -> str:
        """A name that the net does not define yet under the current name scope."""

        def is_taken(name: str) -> bool:
            return self._index.defines(ScopedName(name))

        if not prefix:
            name = self._first_free(f"{self}_blob_", "", 0, lambda name: name in self._promised_names or is_taken(name))
            self._promised_names.add(name)
            return name
        stem, end = f"{self}/{prefix}", "" if output_id is None else f":{output_id}"
        if not is_taken(stem + end):
            return stem + end
        # Each name scope counts for itself.
        scoped = self._first_free(ScopedName(stem + "_"), end, 2, self._index.defines)
        return scoped.removeprefix(ScopedName(""))

    def NextBlob(self, prefix: BlobLike = "unnamed") -> BlobReference:
        """A blob that is neither defined nor was returned before. The same calls give the same names in any net."""

        def is_taken(name: str) -> bool:
            return name in self._promised_names or self._index.defines(name)

        name = blob_name(prefix)
        if is_taken(name):
            name = self._first_free(f"{name}_auto_", "", 0, is_taken)
        self._promised_names.add(name)
        return BlobReference(name)

    def NextScopedBlob(self, prefix: str = "unnamed") -> BlobReference:
        return self.NextBlob(ScopedName(prefix))

    # External inputs and outputs

    @property
    def external_inputs(self) -> list[BlobReference]:
        return [BlobReference(name) for name in self._net.external_input]

    @property
    def external_outputs(self) -> list[BlobReference]:
        return [BlobReference(name) for name in self._net.external_output]

    def AddExternalInput(self, *inputs: Any) -> Any:
        """Declares blobs that exist before the net runs. No name scope applies."""
        assert inputs, "give at least one external input"
        for blob in inputs:
            assert not self.is_external_input(blob), f'"{blob}" is an external input of net "{self}" already'
            self._net.external_input.append(blob_name(blob))
        added = [blob if isinstance(blob, BlobReference) else BlobReference(blob) for blob in inputs]
        return added[0] if len(added) == 1 else added

    def AddExternalOutput(self, *outputs: BlobLike) -> None:
        for blob in outputs:
            assert self.BlobIsDefined(blob), f'net "{self}" does not define "{blob!s}", so it cannot be an output'
        self._net.external_output.extend(map(blob_name, outputs))

    def AddExternalInputs(self, *inputs: Any) -> Any:
        return self.AddExternalInput(*inputs)

    def AddExternalOutputs(self, *outputs: BlobLike) -> None:
        self.AddExternalOutput(*outputs)

    def AddScopedExternalInputs(self, *inputs: str) -> list[BlobReference]:
        return [self.AddExternalInput(ScopedName(name)) for name in inputs]

    def AddScopedExternalOutputs(self, *outputs: str) -> None:
        self.AddExternalOutput(*map(ScopedName, outputs))

    # Records, which give the external blobs a structure

    def input_record(self) -> "Field | None":
        return self._input_record

    def output_record(self) -> "Field | None":
        return self._output_record

    def set_input_record(self, input_record: "Field") -> "Field":
        """Declares the record's blobs as external inputs, and makes up blobs if it has none."""
        from caffe2.python import schema, scope

        if not input_record.has_blobs():
            with scope.NameScope(self.Name()):
                input_record = schema.NewRecord(self, input_record)
        assert _same_blobs(self._input_record, input_record), f'net "{self}" has another input record already'
        self._input_record = input_record
        for blob in input_record.field_blobs():
            if not self.is_external_input(blob):
                self.AddExternalInput(blob)
        return input_record

    def set_output_record(self, record: "Field") -> None:
        assert _same_blobs(self._output_record, record), f'net "{self}" has another output record already'
        declared = set(self._net.external_output)
        self.AddExternalOutput(*dict.fromkeys(blob for blob in record.field_blobs() if blob not in declared))
        self._output_record = record

    def AppendOutputRecordField(self, field_name: str, record: "Field") -> None:
        from caffe2.python import schema

        assert isinstance(self._output_record, schema.Struct), f'net "{self}" has no output Struct to append to'
        self.AddExternalOutput(*record.field_blobs())
        self._output_record += schema.Struct((field_name, record))

    def recover_input_record_by_prefix(self, prefix: str) -> None:
        """Rebuilds the input record from the names of the external inputs that start with `prefix`."""
        if (record := _record_from_names(self._net.external_input, prefix)) is not None:
            self.set_input_record(record)

    def recover_output_record_by_prefix(self, prefix: str) -> None:
        if (record := _record_from_names(self._net.external_output, prefix)) is not None:
            self.set_output_record(record)

    # Whole nets

    def AppendNet(self, net: "Net", device_option: caffe2_pb2.DeviceOption | None = None) -> Self:
        """Appends another net's operators, on `device_option` if given, with its external inputs and outputs."""
        other, start = net._net, len(self._net.op)
        self._net.external_input.extend([name for name in other.external_input if not self._index.defines(name)])
        declared = set(self._net.external_output)
        self._net.external_output.extend([name for name in other.external_output if name not in declared])
        self.extend_ops(list(other.op))
        if device_option is not None:
            for operator in self._net.op[start:]:
                operator.device_option.CopyFrom(device_option)
                for step_operator in (inner for step_net in _step_nets(operator) for inner in step_net.op):
                    step_operator.device_option.CopyFrom(device_option)
        return self

    def Clone(
        self,
        name: str,
        blob_remap: Mapping[Any, Any] | None = None,
        op_id_mask: Iterable[int] | None = None,
        remap_funcs: Mapping[str, cloning.RemapFunction] | None = None,
        keep_schema: bool = True,
        update_external_list: bool = False,
    ) -> "Net":
        """Copies the net, or the operators at the positions in `op_id_mask`, with blobs renamed by `blob_remap`.

        `remap_funcs` maps an operator type to a function that renames the blobs in its arguments.
        With `update_external_list`, the external inputs and outputs are worked out anew.
        """
        renames = {blob_name(old): blob_name(new) for old, new in (blob_remap or {}).items()}
        proto = cloning.clone(self._net, name, renames, op_id_mask, remap_funcs or {}, update_external_list)
        clone = Net(proto, inplace=True)
        if keep_schema:
            clone._input_record = _renamed_record(self._input_record, renames, clone)
            clone._output_record = _renamed_record(self._output_record, renames, clone)
        clone._attributes.update({key: list(values) for key, values in self._attributes.items()})
        return clone

    def ClonePartial(
        self,
        name: str,
        inputs: Any,
        outputs: Sequence[BlobLike],
        remap_funcs: Mapping[str, cloning.RemapFunction] | None = None,
    ) -> tuple["Net", list[BlobReference]]:
        """Copies the operators that compute `outputs` from `inputs`, and returns the net and its outputs.

        `inputs` lists blobs, or maps them (as a dict or as pairs) to their new names. What the copy computes is
        named `name/blob`, and what else it reads, such as weights, is shared.
        """
        pairs = inputs.items() if isinstance(inputs, Mapping) else inputs
        bound = [pair if isinstance(pair, tuple) else (pair, pair) for pair in pairs]
        positions, renames, external_inputs, external_outputs = _native.plan_partial_clone(
            self._net.SerializeToString(),
            f"{name}/" if name else "",
            [(blob_name(old), blob_name(new)) for old, new in bound],
            list(map(blob_name, outputs)),
        )
        clone = self.Clone(name, renames, positions, remap_funcs)
        clone.Proto().external_input[:] = external_inputs
        clone.Proto().external_output[:] = external_outputs
        return clone, [BlobReference(output, clone) for output in external_outputs]

    def AddArgument(self, arg_name: str, arg_value: Any) -> None:
        self._net.arg.append(MakeArgument(arg_name, arg_value))

    def add_attribute(self, name: str, obj: Any) -> None:
        """Attaches a Python object, which steps and plans that hold this net can collect."""
        self._attributes[name].append(obj)

    def get_attributes(self, name: str) -> list[Any]:
        return self._attributes.get(name, [])

    def set_rand_seed(self, seed: int = 100, sequence_seed: bool = True, seed_on_op_def: bool = False) -> None:
        """Seeds each operator: with `seed` plus its position, with `seed` mixed with its definition, or with `seed`."""
        import zlib

        assert not (sequence_seed and seed_on_op_def), "choose one of sequence_seed and seed_on_op_def"
        for position, operator in enumerate(self._net.op):
            offset = zlib.crc32(operator.SerializeToString()) if seed_on_op_def else position * sequence_seed
            operator.device_option.random_seed = (seed + offset) % 2**32

    def PopulateProtoWithFileName(self) -> None:
        """Names each operator after the line of Python that added it."""
        for position, operator in enumerate(self._net.op):
            if stack := _tracebacks.operator_tracebacks.get(self.Name(), {}).get(position):
                operator.name = ":".join(map(str, stack[0]))

    def RunAllOnGPU(self, gpu_id: int = 0, use_cudnn: bool = False) -> None:
        nets = [self._net]
        for net in nets:
            net.device_option.CopyFrom(caffe2_pb2.DeviceOption(device_type=workspace.GpuDeviceType, device_id=gpu_id))
            for operator in net.op:
                nets.extend(_step_nets(operator))
                if use_cudnn:
                    operator.engine = "CUDNN"

    def RunAllOnMKL(self) -> None:
        self._net.device_option.CopyFrom(caffe2_pb2.DeviceOption(device_type=caffe2_pb2.MKLDNN))

    def RunAllOnIDEEP(self) -> None:
        self._net.device_option.CopyFrom(caffe2_pb2.DeviceOption(device_type=caffe2_pb2.IDEEP))

    # Observers, on the net of this name in the current workspace

    def AddObserver(self, observer_type: str) -> _native.Observer:
        """Attaches a "TimeObserver" or a "RunCountObserver". The net must have been created."""
        return workspace.C.add_observer_to_net(self.Name(), observer_type)

    def RemoveObserver(self, observer: _native.Observer) -> None:
        workspace.C.remove_observer_from_net(self.Name(), observer)

    def NumObservers(self) -> int:
        return workspace.C.num_observers_on_net(self.Name())


def _step_nets(operator: caffe2_pb2.OperatorDef) -> list[caffe2_pb2.NetDef]:
    return [argument.n for argument in operator.arg if argument.name.endswith("step_net") and argument.HasField("n")]


def _same_blobs(existing: "Field | None", record: "Field") -> bool:
    return existing is None or set(existing.field_blobs()) == set(record.field_blobs())


def _renamed_record(record: "Field | None", renames: Mapping[str, str], net: Net) -> Any:
    if record is None:
        return None
    from caffe2.python import schema

    names = map(str, record.field_blobs())
    return schema.from_blob_list(record, [BlobReference(renames.get(name, name), net) for name in names])


def _record_from_names(names: Iterable[str], prefix: str) -> "Field | None":
    from caffe2.python import schema

    blobs = [BlobReference(name) for name in names if name.startswith(prefix)]
    columns = [str(blob).removeprefix(prefix) for blob in blobs]
    return schema.from_column_list(columns, col_blobs=blobs) if blobs else None


def get_net_name(netlike: Any) -> str:
    return workspace.GetNetName(netlike)


def clone_and_bind_net(
    net: Net,
    name: str,
    prefix: str,
    blob_remap: dict[str, str] | None = None,
    inputs: "Field | None" = None,
    keep_schema: bool = True,
) -> tuple[Net, dict[str, str]]:
    """Clones a net so that it reads the record `inputs`, with `prefix` before each blob that it computes.

    Returns the clone and the renaming, which extends `blob_remap`.
    """
    from caffe2.python._core.ssa import get_ssa, get_undefined_blobs

    renames = {} if blob_remap is None else blob_remap
    if inputs is not None:
        declared = net.input_record()
        assert declared is not None, f'net "{net}" has no input record to bind'
        given = dict(zip(inputs.field_names(), inputs.field_blobs(), strict=True))
        for field, blob in zip(declared.field_names(), declared.field_blobs(), strict=True):
            assert field in given, f'net "{net}" reads the field "{field}", but the inputs have only {list(given)}'
            renames[str(blob)] = str(given[field])
    ssa, versions = get_ssa(net._net)
    shared = get_undefined_blobs(ssa)
    for blob in versions:
        renames.setdefault(blob, blob if blob in shared else prefix + blob)
    return net.Clone(name, renames, keep_schema=keep_schema), renames
