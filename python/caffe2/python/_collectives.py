"""The kernels of the operators between processes and between GPUs."""

import os
from collections.abc import Sequence
from datetime import timedelta
from functools import reduce
from typing import TYPE_CHECKING, Any, TypeAlias

import demitasse
from demitasse import Tensor, _ranks
from demitasse._native import Endpoint
from demitasse._waiting import missing_keys

if TYPE_CHECKING:
    from demitasse._group import Group

_Blobs: TypeAlias = Sequence[Endpoint]


# Stores


def open_store(outputs: _Blobs, path: str, prefix: str) -> None:
    from demitasse._group import distributed

    os.makedirs(path, exist_ok=True)
    store = distributed.FileStore(os.path.join(path, "store"), -1)
    store.set_timeout(timedelta(seconds=_ranks.timeout()))
    outputs[0].hold(distributed.PrefixStore(prefix, store))


def _store(blob: Endpoint) -> Any:
    if not hasattr(store := blob.handle(), "compare_set"):
        raise TypeError(f'"{blob.name}" holds no store\nhelp: make one with FileStoreHandlerCreate')
    return store


def _await_keys(store: Any, keys: list[str]) -> None:
    seconds = store.timeout.total_seconds()
    if missing := missing_keys(store, keys, seconds):
        raise RuntimeError(f"the keys {missing} did not come within {seconds:g} seconds")


def store_set(inputs: _Blobs, key: str | None) -> None:
    _store(inputs[0]).set(key or inputs[1].name, inputs[1].blob.serialize(inputs[1].name))


def store_get(inputs: _Blobs, outputs: _Blobs, key: str | None) -> None:
    store, key = _store(inputs[0]), key or outputs[0].name
    _await_keys(store, [key])
    outputs[0].blob.deserialize(store.get(key))


def store_add(inputs: _Blobs, outputs: _Blobs, key: str, amount: int) -> None:
    outputs[0].write(demitasse.tensor([_store(inputs[0]).add(key, amount)]))


def store_wait(inputs: _Blobs, keys: list[str]) -> None:
    listed = [name.decode() for blob in inputs[1:] for name in blob.blob.fetch().flat]
    _await_keys(_store(inputs[0]), keys + listed)


# Common worlds


def create_world(
    inputs: _Blobs,
    outputs: _Blobs,
    rank: int | None,
    size: int | None,
    timeout_ms: int | None,
    interface: str | None,
    transport: str | None,
) -> None:
    from demitasse._group import Group, distributed

    rank, size = _ranks.get_rank() if rank is None else rank, _ranks.get_world_size() if size is None else size
    if rank >= size:
        raise ValueError(f"rank is {rank}, but must be less than size, which is {size}")
    if transport not in (None, "", "tcp"):
        raise ValueError(f'transport is "{transport}", but Gloo has only "tcp" here')
    seconds = timeout_ms / 1000 if timeout_ms else _ranks.timeout()
    if inputs:
        keys = distributed.PrefixStore(outputs[0].name, _store(inputs[0]))
        outputs[0].hold(Group.on_store(keys, rank, size, seconds, interface))
    else:
        outputs[0].hold(Group.launched(rank, size, seconds, interface))


def _world(blob: Endpoint) -> "Group":
    from demitasse._group import Group

    if not isinstance(group := blob.handle(), Group):
        raise TypeError(f'"{blob.name}" holds no open common world\nhelp: make one with CreateCommonWorld')
    return group


def clone_world(inputs: _Blobs, outputs: _Blobs) -> None:
    outputs[0].hold(_world(inputs[0]).clone())


def destroy_world(inputs: _Blobs) -> None:
    inputs[0].hold(None)


def barrier(inputs: _Blobs) -> None:
    _world(inputs[0]).agree("Barrier")


# Collectives


def _described(tensor: Tensor) -> str:
    return f"{str(tensor.dtype).removeprefix('demitasse.')} {list(tensor.shape)}"


def _alike(blobs: _Blobs, outputs: _Blobs | None = None) -> list[Tensor]:
    """The tensors, which have one type and one shape, and an output each if those are given."""
    tensors = [blob.tensor() for blob in blobs]
    for blob, tensor in zip(blobs, tensors, strict=True):
        if _described(tensor) != _described(tensors[0]):
            raise ValueError(
                f'"{blob.name}" is {_described(tensor)}, but must be like "{blobs[0].name}", {_described(tensors[0])}'
            )
    if outputs is not None and len(outputs) != len(blobs):
        raise ValueError(f"it has {len(outputs)} outputs, but needs one for each of its {len(blobs)} tensors")
    return tensors


def _total(tensors: Sequence[Tensor], root: int = 0) -> Tensor:
    return reduce(lambda total, term: total + term, (tensor.to(tensors[root].device) for tensor in tensors))


def _own_total(blobs: _Blobs, outputs: _Blobs) -> tuple[list[Tensor], Tensor]:
    """The tensors, and their sum in memory that may be overwritten."""
    tensors = _alike(blobs, outputs)
    total = _total(tensors)
    return tensors, total.clone() if len(tensors) == 1 and blobs[0].name != outputs[0].name else total


def _distribute(result: Tensor, outputs: _Blobs, like: Sequence[Tensor]) -> None:
    for output, tensor in zip(outputs, like, strict=True):
        output.write(result.to(tensor.device))


def allreduce(inputs: _Blobs, outputs: _Blobs) -> None:
    tensors, total = _own_total(inputs[1:], outputs)
    _world(inputs[0]).allreduce(f"Allreduce of {_described(total)}", total)
    _distribute(total, outputs, tensors)


def start_allreduce(inputs: _Blobs, outputs: _Blobs) -> None:
    tensor = inputs[1].tensor()
    outputs[0].hold(_world(inputs[0]).start_allreduce(f"Allreduce of {_described(tensor)}", tensor))


def finish_allreduce(inputs: _Blobs, outputs: _Blobs) -> None:
    if not callable(finish := inputs[0].handle()):
        raise TypeError(f'"{inputs[0].name}" is not the output of an AllreduceStart')
    finish()
    outputs[0].write(inputs[1].tensor())


def broadcast(inputs: _Blobs, outputs: _Blobs, root: int) -> None:
    group, tensors = _world(inputs[0]), _alike(inputs[1:], outputs)
    if root >= group.size:
        raise ValueError(f"root is {root}, but there are {group.size} ranks")
    values = tensors[0] if inputs[1].name == outputs[0].name else tensors[0].clone()
    group.broadcast(f"Broadcast of {_described(values)} from rank {root}", values, root)
    _distribute(values, outputs, tensors)


def allgather(inputs: _Blobs, outputs: _Blobs) -> None:
    group, tensors = _world(inputs[0]), _alike(inputs[1:])
    own = demitasse.stack([tensor.to(tensors[0].device) for tensor in tensors])
    gathered = demitasse.empty(group.size * own.numel(), dtype=own.dtype, device=own.device)
    group.allgather(f"Allgather of {_described(own)}", gathered, own)
    outputs[0].write(gathered)


def reduce_scatter(inputs: _Blobs, outputs: _Blobs) -> None:
    group, counts = _world(inputs[0]), inputs[-1].blob.fetch().ravel().tolist()
    tensors, total = _own_total(inputs[1:-1], outputs)
    if len(counts) != group.size or min(counts) < 0 or sum(counts) != total.numel():
        raise ValueError(f"the counts are {counts}, but must share {total.numel()} elements among {group.size} ranks")
    group.allreduce(f"ReduceScatter of {_described(total)} into {counts}", total)
    flat, start, count = total.view(-1), sum(counts[: group.rank]), counts[group.rank]
    flat[:count] = flat[start : start + count]
    _distribute(total, outputs, tensors)


# The GPUs of one process


def _check_root(root: int, inputs: _Blobs) -> None:
    if root >= len(inputs):
        raise ValueError(f"root is {root}, but there are {len(inputs)} inputs")


def gpus_allreduce(inputs: _Blobs, outputs: _Blobs) -> None:
    tensors = _alike(inputs, outputs)
    _distribute(_total(tensors), outputs, tensors)


def gpus_broadcast(inputs: _Blobs, outputs: _Blobs, root: int) -> None:
    _check_root(root, inputs)
    tensors = _alike(inputs, outputs)
    _distribute(tensors[root], outputs, tensors)


def gpus_reduce(inputs: _Blobs, outputs: _Blobs, root: int) -> None:
    _check_root(root, inputs)
    outputs[0].write(_total(_alike(inputs), root))


def gpus_allgather(inputs: _Blobs, outputs: _Blobs) -> None:
    tensors = _alike(inputs, outputs)
    _distribute(demitasse.stack([tensor.to(tensors[0].device) for tensor in tensors]), outputs, tensors)


def gpus_reduce_scatter(inputs: _Blobs, outputs: _Blobs) -> None:
    tensors = _alike(inputs, outputs)
    if tensors[0].shape[:1] != (len(tensors),):
        raise ValueError(f'"{inputs[0].name}" is {_described(tensors[0])}, but needs a row for each of the inputs')
    for output, row, tensor in zip(outputs, _total(tensors), tensors, strict=True):
        output.write(row.to(tensor.device))
