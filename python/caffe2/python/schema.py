"""Records: nested data, stored as one blob for each column.

    row = Struct(("label", np.int32), ("ids", List(np.int64)))
    row.field_names()  # ["label", "ids:lengths", "ids:values"]

A record's columns hold nothing (it is then a schema), `BlobReference`s, or arrays.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from caffe2.python import core, workspace
from caffe2.python._schema_fields import FIELD_SEPARATOR as FIELD_SEPARATOR
from caffe2.python._schema_fields import FeatureSpec as FeatureSpec
from caffe2.python._schema_fields import Field as Field
from caffe2.python._schema_fields import List as List
from caffe2.python._schema_fields import ListWithEvicted as ListWithEvicted
from caffe2.python._schema_fields import Metadata as Metadata
from caffe2.python._schema_fields import Scalar as Scalar
from caffe2.python._schema_fields import Struct as Struct
from caffe2.python._schema_fields import normalize_field
from caffe2.python.core import BlobReference as BlobReference

_DTYPES = {
    core.DataType.STRING: np.str_,
    core.DataType.FLOAT16: np.float16,
    core.DataType.FLOAT: np.float32,
    core.DataType.DOUBLE: np.float64,
    core.DataType.BOOL: np.bool_,
    core.DataType.INT8: np.int8,
    core.DataType.INT16: np.int16,
    core.DataType.INT32: np.int32,
    core.DataType.INT64: np.int64,
    core.DataType.UINT8: np.uint8,
    core.DataType.UINT16: np.uint16,
}


def data_type_for_dtype(dtype: np.dtype[Any]) -> int:
    for data_type, known in _DTYPES.items():
        if dtype.base == known or (known is np.str_ and dtype.base.kind in "SU"):
            return data_type
    raise TypeError(f"there is no DataType for {dtype.base}")


def dtype_for_core_type(core_type: int) -> Any:
    if core_type not in _DTYPES:
        raise TypeError(f"there is no NumPy type for the DataType {core_type}")
    return _DTYPES[core_type]


# Making schemas


def Map(keys: Any, values: Any, keys_name: str = "keys", values_name: str = "values", lengths_blob: Any = None) -> List:
    """A list of pairs."""
    return List(Struct((keys_name, keys), (values_name, values)), lengths_blob)


def MapWithEvicted(
    keys: Any,
    values: Any,
    keys_name: str = "keys",
    values_name: str = "values",
    lengths_blob: Any = None,
    evicted_values: Any = None,
) -> ListWithEvicted:
    return ListWithEvicted(Struct((keys_name, keys), (values_name, values)), lengths_blob, evicted_values)


def NamedTuple(name_prefix: str, *fields: Any) -> Struct:
    return Struct(*((f"{name_prefix}_{position}", field) for position, field in enumerate(fields)))


def Tuple(*fields: Any) -> Struct:
    """A struct whose fields are named `field_0`, `field_1` and so on."""
    return NamedTuple("field", *fields)


def RawTuple(num_fields: int, name_prefix: str = "field") -> Struct:
    """A tuple of columns of unknown type."""
    assert num_fields >= 0, f"a tuple cannot have {num_fields} fields"
    return NamedTuple(name_prefix, *[np.void] * num_fields)


def from_dtype(dtype: Any, _outer_shape: tuple[int, ...] = ()) -> Field:
    """The schema of a NumPy type, which may be structured."""
    dtype = np.dtype(dtype)
    shape = (*_outer_shape, *dtype.shape)
    if dtype.base.names is None:
        return Scalar(np.dtype((dtype.base, shape)))
    return Struct(*((name, from_dtype(dtype.base[name], shape)) for name in dtype.base.names))


def from_column_list(
    col_names: Sequence[str],
    col_types: Sequence[Any] | None = None,
    col_blobs: Sequence[Any] | None = None,
    col_metadata: Sequence[Metadata | None] | None = None,
) -> Field:
    """The record that has these columns, which may come in any order."""
    absent = [None] * len(col_names)
    details = (absent if given is None else given for given in (col_types, col_blobs, col_metadata))
    tree: dict[str, Any] = {}
    for name, dtype, blob, metadata in zip(col_names, *details, strict=True):
        *parents, leaf = name.split(FIELD_SEPARATOR)
        node = tree
        for parent in parents:
            node = node.setdefault(parent, {})
        node[leaf] = Scalar(dtype, blob, metadata)

    def build(node: Any) -> Field:
        if isinstance(node, Field):
            return node
        children = {name: build(child) for name, child in node.items()}
        lengths = children.pop("lengths", None)
        if lengths is None:
            return children[""] if list(children) == [""] else Struct(*children.items())
        evicted = children.pop("_evicted_values", None)
        items = children["values"] if list(children) == ["values"] else Struct(*children.items())
        return List(items, lengths) if evicted is None else ListWithEvicted(items, lengths, evicted)

    return build(tree)


def from_blob_list(schema: Field, values: Any, throw_on_type_mismatch: bool = False) -> Any:
    """A record like `schema` whose columns hold these blobs or arrays."""
    assert isinstance(schema, Field), f"wanted a Field, but got {type(schema).__name__}"
    values = [values] if isinstance(values, BlobReference) else values
    record = schema.clone_schema()
    columns = record.all_scalars()
    assert len(columns) == len(values), f"the schema has {len(columns)} columns, but {len(values)} values were given"
    for column, value in zip(columns, values, strict=True):
        column.set_value(value, throw_on_type_mismatch, unsafe=True)
    return record


def as_record(value: Any) -> Any:
    """A field as it is, a dict or a list of named pairs as a struct, another list as a tuple, a blob as a column."""
    if isinstance(value, Field):
        return value
    items = list(value.items()) if isinstance(value, dict) else value
    if not isinstance(items, list | tuple):
        return normalize_field(items)
    if all(isinstance(item, tuple) and len(item) == 2 and isinstance(item[0], str) for item in items):
        return Struct(*((name, as_record(item)) for name, item in items))
    return Tuple(*map(as_record, items))


def attach_metadata_to_scalars(field: Field, metadata: Metadata) -> None:
    for column in field.all_scalars():
        column.set_metadata(metadata)


# Records in nets and workspaces


def NewRecord(net: core.Net, schema: Field) -> Any:
    """A record like `schema` with a new blob for each column, named after it within the name scope."""
    return from_blob_list(schema, [net.NextScopedBlob(name or "unnamed_scalar") for name in schema.field_names()])


def ConstRecord(net: core.Net, array_record: Field) -> Any:
    """A record of new blobs, which `net` fills with the record's arrays."""
    record = NewRecord(net, array_record)
    for blob, values in zip(record.field_blobs(), array_record.field_blobs(), strict=True):
        net.Const(values, blob)
    return record


def InitEmptyRecord(net: core.Net, schema_or_record: Field, enforce_types: bool = False) -> Any:
    """Lets `net` fill a record with no rows. Columns of unknown type become float, or an error if `enforce_types`."""
    record = schema_or_record if schema_or_record.has_blobs() else NewRecord(net, schema_or_record)
    for column in record.all_scalars():
        is_typed = enforce_types or column.dtype.base != np.void
        data_type = data_type_for_dtype(column.dtype) if is_typed else None
        net.ConstantFill([], column.get(), shape=[0, *column.dtype.shape], dtype=data_type)
    return record


def _references(record: Field) -> list[BlobReference]:
    blobs = record.field_blobs()
    assert all(isinstance(blob, BlobReference) for blob in blobs), "wanted a record of blobs, but it holds arrays"
    return blobs


def FetchRecord(blob_record: Field, ws: Any = None, throw_on_type_mismatch: bool = False) -> Any:
    """A record of the arrays that these blobs hold, in `ws` or the current workspace."""
    fetch = workspace.FetchBlob if ws is None else ws.fetch_blob
    return from_blob_list(blob_record, list(map(fetch, _references(blob_record))), throw_on_type_mismatch)


def FeedRecord(blob_record: Field, arrays: Any, ws: Any = None) -> None:
    """Feeds a record of arrays, or a list with one for each column."""
    feed = workspace.FeedBlob if ws is None else ws.feed_blob
    blobs, values = _references(blob_record), arrays.field_blobs() if isinstance(arrays, Field) else arrays
    assert len(blobs) == len(values), f"the record has {len(blobs)} columns, but {len(values)} arrays were given"
    for blob, array in zip(blobs, values, strict=True):
        feed(blob, array)


# Comparing schemas


def is_schema_subset(schema: Field, original_schema: Field) -> bool:
    return set(schema.field_names()) <= set(original_schema.field_names())


def equal_schemas(
    schema: Field,
    original_schema: Field,
    check_field_names: bool = True,
    check_field_types: bool = True,
    check_field_metas: bool = False,
) -> bool:
    wanted = check_field_names, check_field_types, check_field_metas
    aspects = zip(wanted, [Field.field_names, Field.field_types, Field.field_metadata], strict=True)
    return all(aspect(schema) == aspect(original_schema) for is_wanted, aspect in aspects if is_wanted)


def schema_check(schema: Any, previous: Field | None = None) -> Any:
    """`as_record(schema)`, which must have the names and types of `previous`."""
    record = as_record(schema)
    assert previous is None or equal_schemas(record, previous), f"the schema {record} differs from {previous}"
    return record
