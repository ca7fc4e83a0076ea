"""The fields that records are made of. `caffe2.python.schema` is their public home."""

import builtins
import copy
import itertools
import logging
import textwrap
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, Self

import numpy as np

from caffe2.python._core.blob import BlobReference

FIELD_SEPARATOR = ":"
_UNKNOWN_TYPE = np.dtype(np.void)


class FeatureSpec(NamedTuple):
    """Which features of a model a field holds."""

    feature_type: Any = None
    feature_names: Any = None
    feature_ids: Any = None
    feature_is_request_only: Any = None
    desired_hash_size: Any = None
    feature_to_index: Any = None


class Metadata(NamedTuple):
    """What is known of a field's values. Integers are below `categorical_limit`."""

    categorical_limit: int | None = None
    expected_value: float | None = None
    feature_specs: FeatureSpec | None = None


class Field:
    """A tree whose leaves are `Scalar`s. Flattened, it is a list of columns, each with a name, a type and a blob."""

    def __init__(self, children: Iterable["Field"]) -> None:
        self._parent: tuple[Field | None, int] = (None, 0)
        widths = []
        for position, child in enumerate(children):
            child._parent = (self, position)
            widths.append(len(child.all_scalars()))
        self._field_offsets = list(itertools.accumulate(widths, initial=0))

    def get_children(self) -> list[tuple[str, "Field"]]:
        """The parts, by the names that they have in column names."""
        raise NotImplementedError

    def clone(self, keep_blobs: bool = True) -> Self:
        raise NotImplementedError

    def _columns(self) -> Iterator[tuple[str, "Scalar"]]:
        for name, child in self.get_children():
            for inner, scalar in child._columns():
                yield FIELD_SEPARATOR.join(filter(None, [name, inner])), scalar

    def all_scalars(self) -> list["Scalar"]:
        return [scalar for _, scalar in self._columns()]

    def field_names(self) -> list[str]:
        return [name for name, _ in self._columns()]

    def field_types(self) -> list[np.dtype[Any]]:
        return [scalar.dtype for scalar in self.all_scalars()]

    def field_metadata(self) -> list[Metadata | None]:
        return [scalar.metadata for scalar in self.all_scalars()]

    def field_blobs(self) -> list[Any]:
        return [scalar.get() for scalar in self.all_scalars()]

    def has_blobs(self) -> bool:
        return all(scalar._blob is not None for scalar in self.all_scalars())

    def clone_schema(self) -> Self:
        return self.clone(keep_blobs=False)

    def _first_column(self) -> int:
        parent, position = self._parent
        return 0 if parent is None else parent._first_column() + parent._field_offsets[position]

    def slice(self) -> builtins.slice:
        """Where this field's columns lie among those of the whole record."""
        return slice(self._first_column(), self._first_column() + len(self.all_scalars()))

    def _find(self, path: str) -> "Field | None":
        name, _, rest = path.partition(FIELD_SEPARATOR)
        child = self._child(name)
        return child._find(rest) if child is not None and rest else child

    def _child(self, name: str) -> "Field | None":
        return dict(self.get_children()).get(name)

    def __eq__(self, other: object) -> bool:
        """Fields are equal when their columns are, whatever the blobs."""

        def layout(field: Field) -> list[tuple[Any, ...]]:
            return [(name, scalar.dtype, scalar.metadata) for name, scalar in field._columns()]

        return isinstance(other, Field) and layout(self) == layout(other)

    def __repr__(self) -> str:
        parts = "".join(f"{name}={child!r},\n" for name, child in self.get_children())
        return f"{type(self).__name__}(\n{textwrap.indent(parts, '  ')})"


def normalize_field(field: Any, keep_blobs: bool = True) -> Field:
    """A field is cloned, and a type, blob or array becomes a `Scalar`."""
    if isinstance(field, Field):
        return field.clone(keep_blobs)
    return Scalar(dtype=field) if isinstance(field, type | np.dtype) else Scalar(blob=field)


class Scalar(Field):
    """One column. Its type may have a shape, as in `(np.float32, (3,))`, which is that of each row."""

    def __init__(self, dtype: Any = None, blob: Any = None, metadata: Metadata | None = None) -> None:
        self._metadata: Metadata | None = None
        self.set(dtype, blob, metadata, unsafe=True)
        super().__init__([])

    def get_children(self) -> list[tuple[str, Field]]:
        return []

    def _columns(self) -> Iterator[tuple[str, "Scalar"]]:
        yield "", self

    def clone(self, keep_blobs: bool = True) -> Self:
        clone = copy.copy(self)
        clone._parent = (None, 0)
        if not keep_blobs:
            clone.set(self._declared_type, unsafe=True)
        return clone

    def field_type(self) -> np.dtype[Any]:
        return self.dtype

    def id(self) -> int:
        """The position of this column in the whole record."""
        return self._first_column()

    def get(self) -> Any:
        """The `BlobReference` or array."""
        assert self._blob is not None, "this field has no blob; give the record some with NewRecord"
        return self._blob

    __call__ = get

    @property
    def metadata(self) -> Metadata | None:
        return self._metadata

    def set_metadata(self, value: Metadata) -> None:
        assert isinstance(value, Metadata), f"wanted Metadata, but got {type(value).__name__}"
        may_be_integer = self.dtype == _UNKNOWN_TYPE or np.issubdtype(self.dtype.base, np.integer)
        assert value.categorical_limit is None or may_be_integer, f"{self.dtype} cannot have a categorical_limit"
        self._metadata = value

    def set_type(self, dtype: Any) -> None:
        self._declared_type = dtype
        if isinstance(dtype, tuple):
            if dtype[0] is np.void:
                raise TypeError(f"{dtype} gives a shape to an unknown type; use None for the type")
            # Older NumPy reads a size of 1 as no shape at all.
            dtype = (dtype[0], (dtype[1],)) if isinstance(dtype[1], int) else dtype
        self.dtype: np.dtype[Any] = _UNKNOWN_TYPE if dtype is None else np.dtype(dtype)

    def set_value(self, blob: Any, throw_on_type_mismatch: bool = False, unsafe: bool = False) -> None:
        """Changes the blob, and keeps the type."""
        if throw_on_type_mismatch and self.dtype.base != _UNKNOWN_TYPE:
            found = getattr(blob, "dtype", type(blob)) if not isinstance(blob, BlobReference) else "a reference"
            assert found == self.dtype.base, f"wanted an array of {self.dtype.base}, but got {found}"
        self.set(self._declared_type, blob, unsafe=unsafe)

    def set(self, dtype: Any = None, blob: Any = None, metadata: Metadata | None = None, unsafe: bool = False) -> None:
        """Changes the type and the blob. Values are converted to the type, which takes the shape of their rows."""
        if not unsafe:
            logging.getLogger(__name__).warning("a Scalar is changed that others may share; pass unsafe=True if meant")
        if isinstance(blob, str | bytes):
            raise ValueError(f"{blob!r} could be a name or a value; pass a BlobReference or an array")
        self.set_type(dtype)
        self._blob: Any = blob if blob is None or isinstance(blob, BlobReference) else self._to_array(blob)
        if metadata is not None:
            self.set_metadata(metadata)

    def _to_array(self, values: Any) -> Any:
        if self.dtype == _UNKNOWN_TYPE:
            assert isinstance(values, np.ndarray), f"a field without a type needs an array, not {type(values).__name__}"
            return values
        array = np.array(values, self.dtype.base)
        if not isinstance(values, np.ndarray):
            array = np.atleast_1d(array) if array.size else array.reshape(0, *self.dtype.shape)
        if array.ndim > 1:
            self.dtype = np.dtype((self.dtype.base, array.shape[1:]))
        return array

    def __repr__(self) -> str:
        return f"Scalar({self.dtype!r}, {self._blob!r}, {self._metadata!r})"


class List(Field):
    """Any number of items in each row, as the column `lengths` and the columns of all rows' items together."""

    def __init__(self, values: Any, lengths_blob: Any = None) -> None:
        self.lengths = _column(lengths_blob, np.int32)
        self._items = normalize_field(values)
        super().__init__(child for _, child in self.get_children())

    def get_children(self) -> list[tuple[str, Field]]:
        return [("lengths", self.lengths), ("values", self._items)]

    def clone(self, keep_blobs: bool = True) -> Self:
        lengths, items, *more = (child.clone(keep_blobs) for _, child in self.get_children())
        return type(self)(items, lengths, *more)

    def __getattr__(self, name: str) -> Any:
        """The items are `items` or `value`. If they are a `Struct`, its fields can be reached directly."""
        if name.startswith("_"):
            raise AttributeError(name)
        if isinstance(self._items, Struct) and name in self._items.fields:
            return self._items.fields[name]
        if name in ("items", "value"):
            return self._items
        raise AttributeError(f'this List has no field "{name}"')

    def __getitem__(self, path: str) -> Any:
        found = self._find(path)
        if found is None:
            raise KeyError(f'this List has no field "{path}", only {self.field_names()}')
        return found


def _column(field_or_blob: Any, dtype: type) -> Any:
    return field_or_blob.clone() if isinstance(field_or_blob, Field) else Scalar(dtype, field_or_blob)


class ListWithEvicted(List):
    """A `List` of ids, with one more column for the ids that were evicted from a hash table."""

    def __init__(self, values: Any, lengths_blob: Any = None, evicted_values: Any = None) -> None:
        self._evicted_values = _column(evicted_values, np.int64)
        super().__init__(values, lengths_blob)

    def get_children(self) -> list[tuple[str, Field]]:
        return [*super().get_children(), ("_evicted_values", self._evicted_values)]


class Struct(Field):
    """Named fields, in order. A name such as `"a:b"` makes a nested struct, and those of one name are merged."""

    fields: dict[str, Field]

    def __init__(self, *fields: tuple[str, Any]) -> None:
        children: dict[str, Field] = {}
        for path, field in fields:
            name, _, rest = path.partition(FIELD_SEPARATOR)
            assert name and name != "lengths", f'a field of a Struct cannot be named "{path}"'
            child = Struct((rest, field)) if rest else normalize_field(field)
            if name in children:
                earlier = children[name]
                if not (isinstance(earlier, Struct) and isinstance(child, Struct)):
                    raise ValueError(f'the field "{name}" is given twice')
                child = earlier + child
            children[name] = child
        self.__dict__["fields"] = children
        super().__init__(children.values())

    def get_children(self) -> list[tuple[str, Field]]:
        return list(self.fields.items())

    def _child(self, name: str) -> Field | None:
        return self.fields.get(name)

    def clone(self, keep_blobs: bool = True) -> Self:
        return type(self)(*((name, child if keep_blobs else child.clone(False)) for name, child in self.fields.items()))

    def __len__(self) -> int:
        return len(self.fields)

    def __contains__(self, path: str) -> bool:
        return self._find(path) is not None

    def __getitem__(self, key: Any) -> Any:
        """A field by name, nested name or position, or a struct of several."""
        if isinstance(key, list | tuple):
            return Struct(*((list(self.fields)[each] if isinstance(each, int) else each, self[each]) for each in key))
        found = list(self.fields.values())[key] if isinstance(key, int) else self._find(key)
        if found is None:
            raise KeyError(f'this Struct has no field "{key}", only {self.field_names()}')
        return found

    def get(self, item: str, default_value: Any) -> Any:
        return self.fields.get(item, default_value)

    def __getattr__(self, name: str) -> Any:
        try:
            return self.__dict__["fields"][name]
        except KeyError:
            raise AttributeError(f'this Struct has no field "{name}"') from None

    def __setattr__(self, name: str, value: Any) -> None:
        if "fields" in self.__dict__ and not name.startswith("_"):
            raise TypeError(f'a Struct cannot be changed; to give it "{name}", add another Struct to it')
        super().__setattr__(name, value)

    def __add__(self, other: "Struct") -> "Struct":
        """The fields of both. Nested structs of one name are added too, and any other clash is an error."""
        if not isinstance(other, Struct):
            return NotImplemented
        merged: dict[str, Any] = dict(self.fields)
        for name, right in other.fields.items():
            left = merged.get(name)
            if isinstance(left, List) and isinstance(right, List):
                merged[name] = List(left.items + right.items, left.lengths)
            elif isinstance(left, Struct) and isinstance(right, Struct):
                merged[name] = left + right
            elif left is None:
                merged[name] = right
            else:
                raise TypeError(f'both have a field "{name}", and a {type(left).__name__} cannot be merged')
        return Struct(*merged.items())

    def __sub__(self, other: "Struct") -> "Struct":
        """The fields that `other` lacks. A nested struct that loses all its fields goes too."""
        if not isinstance(other, Struct):
            return NotImplemented
        kept = []
        for name, left in self.fields.items():
            right = other.fields.get(name)
            if right is not None and type(left) is not type(right):
                raise TypeError(f'"{name}" is a {type(left).__name__} here, but a {type(right).__name__} there')
            if right is None:
                kept.append((name, left))
            elif isinstance(left, Struct) and isinstance(right, Struct) and (rest := left - right):
                kept.append((name, rest))
            elif isinstance(left, List) and isinstance(right, List) and (rest := _remaining_items(left, right)):
                kept.append((name, List(rest, left.lengths)))
        return Struct(*kept)


def _remaining_items(left: List, right: List) -> Struct:
    return left.items - right.items if isinstance(left.items, Struct) else Struct()
