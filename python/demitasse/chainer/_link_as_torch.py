"""A Chainer link as a torch module."""

from collections.abc import Callable, Iterator
from typing import Any, Self

import numpy as np
import torch

from demitasse import asarray, astensor
from demitasse.chainer._common import copied, flatten, free_name, is_on_gpu, shared, shares
from demitasse.chainer._library import chainer


class _Call(torch.autograd.Function):  # type: ignore[misc]
    """One call of a link in torch's graph. `run` gives the Chainer variables that go in and those that come out."""

    @staticmethod
    def forward(ctx: Any, run: Callable[[], tuple[list[Any], list[Any]]], *tensors: torch.Tensor) -> Any:
        ctx.sources, ctx.results = run()
        # Chainer keeps views of these, and saving them makes torch refuse a backward pass after they have changed.
        ctx.save_for_backward(*tensors)
        # Chainer may keep a result too, and the caller may go on to work in place.
        return tuple(copied(result.array) for result in ctx.results)

    @staticmethod
    @torch.autograd.function.once_differentiable  # type: ignore[misc,untyped-decorator,unused-ignore]
    def backward(ctx: Any, *gradients: torch.Tensor) -> Any:
        wanted = [source for source, _ in zip(ctx.sources, ctx.saved_tensors, strict=True) if source.requires_grad]
        pairs = [
            (result, grad) for result, grad in zip(ctx.results, gradients, strict=True) if result.dtype.kind == "f"
        ]
        # A fresh node for each result keeps apart those that are one variable, or an input.
        results = [chainer.functions.identity(result) for result, _ in pairs]
        seeds = [chainer.Variable(asarray(grad.contiguous())) for _, grad in pairs]
        found = dict(zip(map(id, wanted), chainer.grad(results, wanted, seeds), strict=True))
        grads = (found.get(id(source)) for source in ctx.sources)
        return None, *(None if grad is None else copied(grad.array) for grad in grads)


class LinkAsTorchModel(torch.nn.Module):  # type: ignore[misc]
    """A module whose parameters and buffers are those of `link`, on the same memory.

    Its children mirror the link's. A name that a module needs for itself, such as `link`, gets `wrapped_` before it.
    """

    def __init__(self, link: Any) -> None:
        if not isinstance(link, chainer.Link):
            raise TypeError(f"got a {type(link).__name__}, but a chainer.Link is wanted")
        if unknown := [name for name, parameter in link.namedparams() if parameter.array is None]:
            raise ValueError(f"the shapes of {unknown} are not known yet; run the link once before wrapping it")
        self._wrap(link, {})

    def _wrap(self, link: Any, tensors: dict[int, torch.nn.Parameter]) -> None:
        super().__init__()
        self.link = link
        # For each of our names, Chainer's name and the value that Chainer last had under it.
        self._shared: dict[str, tuple[str, Any]] = {}
        for position, child in enumerate(link.children()):
            module = LinkAsTorchModel.__new__(LinkAsTorchModel)
            module._wrap(child, tensors)
            self.add_module(
                str(position) if isinstance(link, chainer.ChainList) else free_name(self, child.name), module
            )
        for name in sorted(link._params):
            parameter, own = getattr(link, name), free_name(self, name)
            learns = parameter.requires_grad and (parameter.update_rule is None or parameter.update_rule.enabled)
            tensor = torch.nn.Parameter(astensor(parameter.array), learns)
            self.register_parameter(own, tensors.setdefault(id(parameter.array), tensor))
            self._shared[own] = name, parameter.array
        for name in sorted(link._persistent):
            if isinstance(value := getattr(link, name), np.ndarray | np.number | int | float) or is_on_gpu(value):
                own = free_name(self, name)
                self.register_buffer(own, shared(value))
                self._shared[own] = name, value

    def _parts(self) -> Iterator["LinkAsTorchModel"]:
        return (part for part in self.modules() if isinstance(part, LinkAsTorchModel))

    def _synchronize(self) -> None:
        """Restores the sharing wherever one side has replaced an array. A plain number, as a counter is, is copied."""
        for own, (name, last) in self._shared.items():
            tensor, held = getattr(self, own), getattr(self.link, name)
            owner, field = (held, "array") if isinstance(held, chainer.Variable) else (self.link, name)
            value = getattr(owner, field)
            if value is not last:
                tensor.data = shared(value)
            elif not (isinstance(value, np.ndarray) or is_on_gpu(value)):
                setattr(owner, field, tensor.item())
            elif not shares(value, tensor):
                setattr(owner, field, asarray(tensor))
            self._shared[own] = name, getattr(owner, field)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        self._synchronize()
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call,unused-ignore]
        self._synchronize()
        for parameter in self.link.params():
            # The arrays are there already, but the link keeps a note of its device.
            self.link.to_device(chainer.backend.get_device_from_array(parameter.array))
            break
        return self

    def _save_to_state_dict(self, *arguments: Any) -> None:
        self._synchronize()
        super()._save_to_state_dict(*arguments)  # type: ignore[no-untyped-call,unused-ignore]

    def _load_from_state_dict(self, *arguments: Any) -> None:
        self._synchronize()
        super()._load_from_state_dict(*arguments)  # type: ignore[no-untyped-call,unused-ignore]
        self._synchronize()

    def _pairs(self) -> list[tuple[Any, torch.Tensor]]:
        """Each of Chainer's parameters once, with its tensor."""
        names = ((part, own, name) for part in self._parts() for own, (name, _) in part._shared.items())
        pairs = ((getattr(part.link, name), getattr(part, own)) for part, own, name in names)
        return list({id(held): (held, tensor) for held, tensor in pairs if isinstance(held, chainer.Variable)}.values())

    def forward(self, *arguments: Any, **keywords: Any) -> Any:
        """Calls the link with tensors in place of variables, in the mode that this module is in."""
        inputs, restore_arguments = flatten((arguments, keywords), torch.Tensor)
        pairs, records, restorers = self._pairs(), torch.is_grad_enabled(), []

        def run() -> tuple[list[Any], list[Any]]:
            variables = [chainer.Variable(asarray(each), requires_grad=each.requires_grad) for each in inputs]
            positional, named = restore_arguments(variables)
            with chainer.using_config("train", self.training), chainer.using_config("enable_backprop", records):
                results, restore = flatten(self.link(*positional, **named), chainer.Variable)
            restorers.append(restore)
            return variables + [parameter for parameter, _ in pairs], results

        for part in self._parts():
            part._synchronize()
        results = _Call.apply(run, *inputs, *(tensor for _, tensor in pairs))  # type: ignore[no-untyped-call,unused-ignore]
        for part in self._parts():
            part._synchronize()
        return restorers[0](results)

    def __getstate__(self) -> Any:
        for part in self._parts():
            part._synchronize()
        return self.link, [each.requires_grad for each in self.parameters()], [each.training for each in self._parts()]

    def __setstate__(self, state: Any) -> None:
        link, learning, training = state
        self._wrap(link, {})
        for parameter, learns in zip(self.parameters(), learning, strict=True):
            parameter.requires_grad = learns
        for part, mode in zip(self._parts(), training, strict=True):
            part.training = mode
