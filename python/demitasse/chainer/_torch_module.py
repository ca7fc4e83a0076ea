"""A torch module as a Chainer link."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from demitasse import asarray, astensor
from demitasse.chainer._common import copied, flatten, free_name, is_on_gpu, shares
from demitasse.chainer._library import chainer


class _Parameter(chainer.Parameter):  # type: ignore[misc]
    """Keeps its values and its gradient in a torch parameter, so the two frameworks cannot disagree on either."""

    tensor: torch.Tensor | None = None
    # Chainer's hooks want a gradient for every parameter, and a frozen one must not get it on the torch side.
    _frozen_grad: Any = None

    def __init__(self, tensor: torch.Tensor) -> None:
        super().__init__(asarray(tensor))
        self.tensor = tensor

    def follow(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor
        if not shares(self.array, tensor):
            super()._set_array(asarray(tensor))
            self._frozen_grad = self._device = None

    def _set_array(self, d: Any, *, layout_check: bool = True) -> None:
        # Rebinding the array would end the sharing without a word.
        if d is not self.array:
            self.array[...] = d

    @property
    def _grad(self) -> Any:
        if self.tensor is None or not self.tensor.requires_grad:
            return self._frozen_grad
        if self.tensor.grad is not None and self.tensor.grad.is_sparse:
            self.tensor.grad = self.tensor.grad.to_dense()
        return None if self.tensor.grad is None else asarray(self.tensor.grad)

    @_grad.setter
    def _grad(self, array: Any) -> None:
        if self.tensor is None or not self.tensor.requires_grad:
            self._frozen_grad = array
        else:
            self.tensor.grad = (
                None if array is None else astensor(array if is_on_gpu(array) else np.require(array, None, ["C", "W"]))
            )

    @property
    def _grad_var(self) -> Any:
        return None if self._grad is None else chainer.Variable(self._grad)

    @_grad_var.setter
    def _grad_var(self, _: Any) -> None:
        """Chainer sets `_grad` whenever it sets this."""

    def update(self) -> None:
        if self.tensor is not None and self.tensor.requires_grad:
            super().update()
            # A backward pass that saved the old values then fails, instead of giving a wrong gradient.
            torch.autograd.graph.increment_version(self.tensor)


class _Call(chainer.Function):  # type: ignore[misc]
    """One call of a torch module in Chainer's graph. The last input only draws the backward pass here."""

    def __init__(self, module: torch.nn.Module, restore_arguments: Any, differentiate: list[bool]) -> None:
        self.module, self.restore_arguments, self.differentiate = module, restore_arguments, differentiate

    def forward(self, arrays: tuple[Any, ...]) -> tuple[Any, ...]:
        # The module gets copies, since it may work in place on arrays that Chainer keeps for its own backward pass.
        self.sources = [
            copied(array).requires_grad_(wanted) for array, wanted in zip(arrays, self.differentiate, strict=False)
        ]
        arguments, keywords = self.restore_arguments(source.clone() for source in self.sources)
        self.results, self.restore_results = flatten(self.module(*arguments, **keywords), torch.Tensor)
        return tuple(asarray(result) for result in self.results)

    def backward(self, _: Any, gradients: tuple[Any, ...]) -> tuple[Any, ...]:
        pairs = zip(self.results, gradients, strict=True)
        seeds = {result: copied(grad) for result, grad in pairs if grad is not None and result.requires_grad}
        for source in self.sources:
            source.grad = None
        torch.autograd.backward(list(seeds), list(seeds.values()), retain_graph=True)
        return (*(None if source.grad is None else asarray(source.grad) for source in self.sources), None)


@contextmanager
def _in_chainers_mode(module: torch.nn.Module) -> Iterator[None]:
    """Outside Chainer's training mode the module is evaluated. Within it, each part keeps the mode that it has."""
    modes = {part: part.training for part in module.modules()}
    if not chainer.config.train:
        module.eval()
    try:
        with torch.set_grad_enabled(chainer.config.enable_backprop):
            yield
    finally:
        for part, training in modes.items():
            part.training = training


class TorchModule(chainer.Chain):  # type: ignore[misc]
    """A link whose parameters, gradients and persistent values are those of `module`, on the same memory.

    Its children mirror the module's. A name that a link needs for itself, such as `module`, gets `wrapped_` before it.
    """

    def __init__(self, module: torch.nn.Module) -> None:
        self._wrap(module, {})

    def _wrap(self, module: torch.nn.Module, owners: dict[torch.Tensor, _Parameter]) -> None:
        if not isinstance(module, torch.nn.Module):
            raise TypeError(f"got a {type(module).__name__}, but a torch.nn.Module is wanted")
        super().__init__()
        self.module = module
        self._torch_names: dict[str, str] = {}
        for name, child in module._modules.items():
            if child is not None:
                link = TorchModule.__new__(TorchModule)
                link._wrap(child, owners)
                self.add_link(free_name(self, name), link)
        for name, tensor in module.named_parameters(recurse=False, remove_duplicate=False):
            if isinstance(tensor, torch.nn.UninitializedParameter):
                raise ValueError(f"the shape of {name!r} is not known yet; run the module once before wrapping it")
            own = free_name(self, name)
            self._torch_names[own] = name
            # A tied weight is registered once, or each step would update it twice.
            if tensor in owners:
                setattr(self, own, owners[tensor])
                continue
            owners[tensor] = _Parameter(tensor)
            with self.init_scope():
                setattr(self, own, owners[tensor])
        for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
            own = free_name(self, name)
            self._torch_names[own] = name
            self.add_persistent(own, asarray(buffer))

    def _follow(self) -> None:
        for own, name in self._torch_names.items():
            held, tensor = getattr(self, own), getattr(self.module, name)
            if isinstance(held, _Parameter):
                held.follow(tensor)
            elif not shares(held, tensor):
                setattr(self, own, asarray(tensor))

    def _sync_from_torch(self) -> None:
        """Follows the tensors that torch has replaced, as `.double()` does. Optimizers and serializers need no call."""
        for link in self.links():
            link._follow()

    def device_resident_accept(self, visitor: Any) -> None:
        """Chainer's `to_device` and its kin. PyTorch moves the tensors, so that they stay shared."""
        self.module.to(astensor(visitor.visit_array(np.zeros(1, np.float32))).device)
        for link in self.links():
            visitor.visit_device_resident(link)
            link._follow()

    def params(self, include_uninit: bool = True) -> Any:
        self._follow()
        return super().params(include_uninit)

    def namedparams(self, include_uninit: bool = True) -> Any:
        self._follow()
        return super().namedparams(include_uninit)

    def serialize(self, serializer: Any) -> None:
        self._follow()
        super().serialize(serializer)

    def forward(self, *arguments: Any, **keywords: Any) -> Any:
        """Calls the module. Arrays and Chainer variables give Chainer variables, and tensors give tensors."""
        inputs, restore = flatten((arguments, keywords), (chainer.Variable, *chainer.get_array_types()))
        with _in_chainers_mode(self.module):
            if not inputs:
                return self.module(*arguments, **keywords)
            variables = [chainer.as_variable(value) for value in inputs]
            call = _Call(self.module, restore, [each.requires_grad and each.dtype.kind == "f" for each in variables])
            results = call(*variables, chainer.Variable(variables[0].device.send(np.zeros((), np.float32))))
        return call.restore_results(results if isinstance(results, tuple) else [results])

    def copy(self, mode: str = "share") -> "TorchModule":
        if mode not in ("share", "copy"):
            raise ValueError(f"the mode is {mode!r}, but a torch module can only be shared or copied")
        return TorchModule(self.module) if mode == "share" else copy.deepcopy(self)

    def __getstate__(self) -> Any:
        return self.module, self.name, [parameter.update_rule for parameter in self.params()]

    def __setstate__(self, state: Any) -> None:
        module, name, rules = state
        self._wrap(module, {})
        self.name = name
        for parameter, rule in zip(self.params(), rules, strict=True):
            parameter.update_rule = rule
