"""A call of each tensor function and method, which must give the same in PyTorch, on the CPU and on a GPU."""

import numpy as np
import torch

import demitasse

_RANDOM = np.random.default_rng(0)
A, B = 2 * _RANDOM.standard_normal((2, 3, 4))
# A tie between the two, ties within a row, and the kinks of the activations.
A[0], B[0, :2] = [0, 1, 1, -3], [0.5, 1]
INDEX = [[2, 0, 2, 1], [1, 1, 0, 0]]

_PLAIN = """
    abs asinh atan ceil cos cosh erf exp expm1 floor isfinite isinf isnan logical_not neg relu round sigmoid sign sin
    sinh square t tan tanh trace trunc tril triu diag diagonal nonzero count_nonzero prod std var norm argsort
    sort unbind all any argmax argmin max mean min sum clone flatten numel squeeze
"""
_BINARY = """
    add sub mul div eq ne lt le gt ge maximum minimum max min remainder fmod logical_and logical_or logical_xor equal
    isclose allclose
"""
_OF_POSITIVES = "acosh log log1p log2 log10 reciprocal rsqrt sqrt"
_IN_PLACE = "ceil exp floor neg relu round sigmoid tanh tril triu"
_ACTIVATIONS = "elu gelu hardsigmoid hardswish hardtanh leaky_relu logsigmoid mish relu6 selu silu softplus softsign"

# `lib` is the library, `F` its `nn.functional`, `a` and `b` are matrices, and `i` is `INDEX`.
# No element lies at a limit of `clamp`, where releases of PyTorch differ in the gradient.
CASES = [
    *(f"lib.{name}(a)" for name in _PLAIN.split()),
    *(f"a.{name}(b)" for name in _BINARY.split()),
    *(f"F.{name}(a * 1.5)" for name in _ACTIVATIONS.split()),
    *(f"(a.abs() + 1.5).{name}()" for name in _OF_POSITIVES.split()),
    *(f"(a / 9).{name}()" for name in ["acos", "asin", "atanh"]),
    *(f"(a * 1).{name}_()" for name in _IN_PLACE.split()),
    *(f"a.{name}()" for name in ["bfloat16", "bool", "half", "int", "element_size", "is_floating_point"]),
    *(line.strip() for line in """
    (a.abs() + 1).log_(), (a.abs() + 1).sqrt_(), (a * 1).pow_(3), a.abs().byte()
    (b * 1).clamp_(-1, 2), (b * 1).clip_(max=2), (b * 1).clamp_min_(0), (b * 1).clamp_max_(0)
    (a * 1).masked_fill_(b > 0, 7), (a * 1).scatter_(0, i[:1], b[:1]), (a * 1).scatter_add_(0, i, b[:2])
    F.gelu(a, approximate="tanh"), F.elu(a, 0.3), F.leaky_relu(a, 0.2), F.softplus(a, 2, 3), F.hardtanh(a, -2, 0.5)
    a.softmax(0), a.softmax(-1), lib.log_softmax(a * 30, 1), a.softmax(1, dtype=lib.float64), a[0, 0].softmax(0)
    a.clamp(-1, 2), a.clamp(min=b / 3), a.clip(None, 0.5), a.clamp_min(2), a.clamp_max(2), a.clamp(2, 0.5)
    a.add(b, alpha=2), a.sub(b[0], alpha=3), a.pow(2), a.abs().add(1).pow(b), a.lerp(b, 0.25), +a
    a % b, a % 2, 7 % b.detach(), a.fmod(-2), lib.maximum(a[:, :1], b[0])
    a.detach() // b.detach(), a.detach() // 2, 7 // b.detach(), a.detach().floor_divide(-2)
    a.div(b, rounding_mode="floor"), a.div(b, rounding_mode="trunc")
    lib.where(a > 0, a, b), lib.where(a > 0, a[0], 2), lib.where(a > 0, 1, 0.5), a.where(b > 0, b[:, :1])
    a.masked_fill(b > 0, -1), a.masked_select(b[0] > 0), (a.detach() / 0).nan_to_num(), a.nan_to_num(1, 2, 3)
    a.amax(1), a.amin((0, 1), keepdim=True), a.max(0).values, a.sum(axis=1, keepdims=True), a.mean(0, dtype=lib.float64)
    a.std(1), a.var(0, unbiased=False), a.var((0, 1), keepdim=True, correction=2), a.std(False), a.std(axis=0)
    a.norm(1), a.norm(dim=1), a.norm(3, 0, True), a.norm(float("inf")), (a * 0).norm(), a.logsumexp(1)
    a.prod(1), a.prod(0, keepdim=True), b.prod(), a.cumsum(1), a.cumsum(-2), a.cumprod(1), a.count_nonzero(1)
    lib.matmul(a, b.t()), a.mm(b.T), a.mv(b[0]), a[0].dot(b[0]), a[0].outer(b[1]), a[None].bmm(b.mT[None])
    a.sort(dim=0, descending=True, stable=True), a.argsort(dim=1, stable=True), b.topk(2), b.topk(1, 0, largest=False)
    a.gather(0, i), a.gather(-1, i), a.index_select(1, i[0]), a.nonzero(as_tuple=True)
    a.scatter(0, i[:1], b[:1]), a.scatter(1, i, 5), a.scatter_add(0, i, b[:2]), a.scatter(0, i[:1], b.detach())
    a.split(2), a.split([1, 3], 1), a.chunk(3, dim=1), a.unbind(1), a.select(1, -1), lib.narrow(a, 1, 1, 2)
    a.flip(0), lib.flip(a, [0, -1]), a.roll(1), a.roll((1, -5), (0, 1)), a.repeat(2, 1, 2), a.tile((2,))
    a.repeat_interleave(2), a.repeat_interleave(i[0], 1), a.tril(-1), a.triu(2)
    a.diagonal(-1), a[0].diag(1), a[1].diag(-2)
    a.swapaxes(0, 1), a[None].movedim(0, -1), a.unflatten(1, (2, -1)), a[0].broadcast_to((2, 4))
    lib.permute(a, (1, 0)), lib.reshape(a, (2, 6)), lib.transpose(a, 0, 1), lib.unsqueeze(a, 1)
    a[0].expand_as(b), a.view_as(b.T), a.T.reshape_as(b), a.type_as(i)
    a.new_zeros(2), a.new_ones(2, 1), a.new_full((2,), 3), a.new_tensor([1, 2])
    """.strip().splitlines()),
]  # fmt: skip


def _flattened(result):
    return [part for item in result for part in _flattened(item)] if isinstance(result, tuple) else [result]


def _evaluate(library, case, dtype, device):
    """The results as arrays with their types, and the gradients of a weighted sum of them."""
    dtype = getattr(library, dtype)
    a, b = (library.tensor(each, device=device).to(dtype).requires_grad_(dtype.is_floating_point) for each in (A, B))
    names = {"lib": library, "F": library.nn.functional, "a": a, "b": b, "i": library.tensor(INDEX, device=device)}
    results = _flattened(eval(case, names))
    found = []
    for result in results:
        if not library.is_tensor(result):
            found.append(("number", result))
            continue
        found.append((str(result.dtype).partition(".")[2], result.detach().cpu().double().numpy()))
        if result.requires_grad:
            weights = library.arange(1, result.numel() + 1, device=device).reshape(result.shape)
            (result * weights).sum().backward(retain_graph=True)
            found += [("gradient", 0 * A if x.grad is None else x.grad.cpu().double().numpy()) for x in (a, b)]
            a.grad = b.grad = None
    return found


def check(case, dtype, device="cpu"):
    ours, theirs = _evaluate(demitasse, case, dtype, device), _evaluate(torch, case, dtype, "cpu")
    assert [(kind, np.shape(values)) for kind, values in ours] == [(kind, np.shape(values)) for kind, values in theirs]
    # PyTorch's own gradient of `hardsigmoid` has a float32 factor.
    tolerance = {"float64": 1e-7 if "hardsigmoid" in case else 1e-10, "float16": 2e-2}.get(dtype, 3e-5)
    for position, ((kind, found), (_, wanted)) in enumerate(zip(ours, theirs, strict=True)):
        np.testing.assert_allclose(found, wanted, tolerance, tolerance, err_msg=f"result {position}, a {kind}")
