"""Loading and running models."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

from demitasse import _native
from demitasse._native import Tensor
from demitasse._sources import Content, File, OnnxFile, OnnxSource, PathLike, listed

if TYPE_CHECKING:
    import torch

# The `outputs`, `threads`, `trusted`, `device` and `precision` of `load`.
_Options = tuple[list[str] | None, int, bool, str, str]


@dataclass(frozen=True)
class Port:
    """An input or an output of a model. What the net does not tell, and a size that is free, is `None`.

    For an ONNX sequence, the type and the shape are those of each of its tensors.
    An output that is a quantised blob gives its integers, and `quantization` is their scale and zero point.
    """

    name: str
    dtype: str | None
    shape: tuple[int | None, ...] | None
    is_sequence: bool = field(default=False, repr=False)
    is_optional: bool = field(default=False, repr=False)
    quantization: tuple[float, int] | None = field(default=None, repr=False)


def _ports(
    fields: Iterable[tuple[str, str | None, Sequence[int | None] | None]], containers: Mapping[str, tuple[bool, bool]]
) -> tuple[Port, ...]:
    return tuple(
        Port(name, dtype, None if shape is None else tuple(shape), *containers[name]) for name, dtype, shape in fields
    )


class Model:
    """A compiled net with its weights, as `load` returns it. Any number of threads may run it at once.

    A pickle or a copy of it holds its weights and its state as they are then, and is compiled anew.
    """

    def __init__(self, compiled: _native.Model) -> None:
        self._compiled = compiled
        containers = dict(compiled.containers())
        self._inputs = _ports(compiled.inputs(), containers)
        quantizations = dict(compiled.quantizations())
        outputs = _ports(compiled.outputs(), containers)
        self._outputs = tuple(replace(port, quantization=quantizations.get(port.name)) for port in outputs)
        self._input_names = [port.name for port in self._inputs]
        self._fed_names: set[str] = set()
        self._options: _Options | None = None
        self._onnx: OnnxFile | None = None
        self._onnx_source: OnnxSource | None = None

    @property
    def inputs(self) -> tuple[Port, ...]:
        """The blobs that are meant to be fed."""
        return self._inputs

    @property
    def outputs(self) -> tuple[Port, ...]:
        """The blobs that a run returns."""
        return self._outputs

    @property
    def metadata(self) -> Mapping[str, str]:
        """The `metadata_props` of an ONNX file. Other formats have none."""
        return MappingProxyType(self._onnx.metadata if self._onnx else {})

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Tensor | Any]:
        """Runs the net on arrays or tensors, given by name.

        A weight may be fed too, and keeps that value. A blob that the net reads and then overwrites is state that
        lasts to the next run. An ONNX sequence is a list of tensors, and an optional that holds nothing is `None`.
        """
        results = self._run(_named(inputs))
        return {port.name: result for port, result in zip(self._outputs, results, strict=True)}

    def _run(self, feeds: list[tuple[str, Any]]) -> list[Tensor | Any]:
        self._fed_names.update(name for name, _ in feeds)
        return self._compiled.run(feeds)

    def __call__(self, /, *inputs: Any, **named: Any) -> Tensor | tuple[Tensor, ...]:
        """Runs the net on its inputs, in order or by name, and returns its output, or a tuple if it has several."""
        names = self._input_names
        if len(inputs) > len(names) or (len(inputs) < len(names) and not named):
            advice = "; `run` takes them by name, and leaves the others as the init net filled them"
            raise TypeError(f"the model takes the inputs {names}, but {len(inputs)} were given{advice}")
        feeds = list(zip(names, inputs, strict=False))
        if not named:
            results = self._compiled.run(feeds)
        elif twice := [name for name, _ in feeds if name in named]:
            raise TypeError(f"the inputs {twice} are given both by position and by name")
        else:
            results = self._run([*feeds, *named.items()])
        return results[0] if len(results) == 1 else tuple(results)

    def __reduce__(self) -> tuple[Any, ...]:
        if self._options is None:
            raise TypeError("only a model that `load` or `from_torch` has returned can be pickled")
        files: list[File]
        weights = {}
        if self._onnx_source is None:
            init, predict = self._compiled.nets_for_copy()
            files = [("init_net.pb", init), ("predict_net.pb", predict)]
        else:
            files = self._onnx_source.files()
            fed = {name: self._compiled.weight(name) for name in list(self._fed_names)}
            weights = {name: weight for name, weight in fed.items() if weight is not None}
        return _restore, (files, self._onnx is not None, self._options, weights, self._inputs, self._outputs)

    def to_onnx(self, path: PathLike, inputs: Mapping[str, Any], *, opset: int = 17) -> None:
        """Writes an ONNX file that takes inputs like these. Each size that the model leaves free stays free.

        `opset` is from 13 to 29. From 23 on, attention and every norm stay single nodes.
        Weights of more than 2 GB go to a second file, with `.data` after its name.
        """
        self._compiled.to_onnx(path, _named(inputs), opset)

    def to_torch(self, inputs: Mapping[str, Any]) -> "torch.nn.Module":
        """A module in evaluation mode, with a copy of the weights, whose `forward` takes inputs like these in order."""
        from demitasse._lowering.graph import Lowered
        from demitasse._lowering.module import module

        return module(Lowered.of(self._compiled.lower(_named(inputs))))

    def __repr__(self) -> str:
        inputs, outputs = ([port.name for port in ports] for ports in (self._inputs, self._outputs))
        return f"<demitasse.Model from {inputs} to {outputs}>"


def _named(inputs: Mapping[str, Any]) -> list[tuple[str, Any]]:
    if not isinstance(inputs, Mapping):
        raise TypeError(f"the inputs are a {type(inputs).__name__}, but a dict from names to arrays is wanted")
    return [(str(name), value) for name, value in inputs.items()]


def _open(named: list[File], nearby: list[File], options: _Options) -> Model:
    compiled, onnx = _native.Model.load((named, nearby), *options)
    model = Model(compiled)
    model._options = options
    if onnx is not None:
        model._onnx = OnnxFile(**onnx)
        model._onnx_source = OnnxSource(model._onnx, named, nearby)
    return model


def _restore(
    files: list[File],
    is_onnx: bool,
    options: _Options,
    weights: dict[str, Tensor],
    inputs: tuple[Port, ...],
    outputs: tuple[Port, ...],
) -> Model:
    """Pickles name this function, so its place and its arguments must stay."""
    if is_onnx:
        model = _open(files[:1], files[1:], options)
    else:
        model = _open(files, [], ([port.name for port in outputs], *options[1:]))
    model._compiled.set_weights(list(weights.items()))
    model._fed_names.update(weights)
    model._inputs = inputs
    model._input_names = [port.name for port in inputs]
    model._outputs = outputs
    return model


def load(
    *paths: PathLike | Content | Iterable[PathLike | Content],
    outputs: str | Iterable[str] | None = None,
    threads: int | None = None,
    device: str = "cpu",
    trusted: bool = False,
    precision: str = "float32",
) -> Model:
    """Opens a model: a folder, an archive, an ONNX file, or an init net and a predict net in any order, binary or text.

    Each file can be given by its path or as its bytes.
    A Detectron pickle, an `.npz` or a safetensors file can stand in for the init net. A pickle never runs code.
    `outputs` names the blobs to return; the default is those that the net declares, or else leaves unread.
    `threads` limits one run; the default is `DEMITASSE_NUM_THREADS`, then `OMP_NUM_THREADS`, then the CPU affinity.
    `device`, which is "cpu" or such as "cuda:1", overrides whichever device the nets name.
    `trusted` allows operators that run code, such as `Python`; by default a model that has one is refused.
    `precision="bfloat16"` rounds the factors of products on a CPU that then multiplies faster, and warns on any other.
    """
    if threads is not None and threads < 1:
        raise ValueError(f"threads is {threads}, but must be at least 1")
    names = [outputs] if isinstance(outputs, str) else None if outputs is None else [str(name) for name in outputs]
    return _open(listed(paths), [], (names, threads or 0, trusted, str(device), precision))
