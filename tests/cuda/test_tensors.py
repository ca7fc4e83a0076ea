import pickle
import sys

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import demitasse
from demitasse import _cuda, _native
from demitasse.nn.utils import rnn

A, B = np.random.default_rng(0).standard_normal((2, 4, 4)).astype("f")
real = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a real GPU")


def assigned(library, a, b):
    c = a * 2
    c[[0, 2]] = b[:2]
    c[1, 1:] = 3
    return c.mul_(b)


FORMULAS = {
    "arithmetic": lambda library, a, b: (a * b + 2 - a / (b.abs() + 1)) ** 2,
    "product": lambda library, a, b: a @ b.T @ b[0],
    "views": lambda library, a, b: a[1:, ::2].transpose(0, 1).reshape(-1) * b[0, 1] + b[:, None].expand(4, 3, 4).sum(),
    "picking": lambda library, a, b: a[[2, 0, 2]] * b[b > 0].mean(),
    "extremes": lambda library, a, b: a.max(1).values * b.min() + b.argmax(0),
    "joining": lambda library, a, b: library.cat([a, b.double()]).mean(0).float(),
    "through the CPU": lambda library, a, b: (a.cpu() * 3).to(b.device) * b,
    "assigning": assigned,
}


@pytest.mark.parametrize("name", FORMULAS)
def test_values_and_gradients_are_pytorch_s(name):
    ours = [demitasse.tensor(each, device="cuda", requires_grad=True) for each in (A, B)]
    theirs, before = [torch.tensor(each, requires_grad=True) for each in (A, B)], _native.fallback_count()
    found, wanted = FORMULAS[name](demitasse, *ours), FORMULAS[name](torch, *theirs)
    found.sum().backward(), wanted.sum().backward()
    for tensor, reference in [(found, wanted), *((a.grad, b.grad) for a, b in zip(ours, theirs, strict=True))]:
        assert str(tensor.device) == "cuda:0"
        assert_allclose(tensor.detach().cpu(), reference.detach(), rtol=1e-4, atol=1e-5)
    assert _native.fallback_count() == before


def test_a_gradient_returns_to_the_cpu():
    x = demitasse.tensor(A, requires_grad=True)
    demitasse.ops.Relu(x.to("cuda")).sum().backward()
    assert_allclose(x.grad, A > 0)


def test_the_host_reads_it_only_when_asked():
    x = demitasse.ones(2, device="cuda")
    assert (x.tolist(), x[0].item(), repr(x)) == (
        [1, 1],
        1,
        "tensor([1., 1.], dtype=demitasse.float32, device='cuda:0')",
    )
    assert pickle.loads(pickle.dumps(x)).device == demitasse.zeros_like(x).device == x.device
    for read in (x.numpy, lambda: np.asarray(x), lambda: memoryview(x), x.share_memory_):
        with pytest.raises((TypeError, RuntimeError), match="cuda:0"):
            read()
    with pytest.raises(RuntimeError, match="cuda:0 and on cpu"):
        x + demitasse.ones(2)


def test_pytorch_shares_the_memory_both_ways():
    x = demitasse.zeros(2, 3, device="cuda")
    view = demitasse.astensor(x[:, 1:])
    torch.from_dlpack(x).add_(1)
    demitasse.from_dlpack(view.T).mul_(5)
    assert x.tolist() == [[1, 5, 5]] * 2
    assert demitasse.from_dlpack(view).device == x.device


def test_sequences_pack_on_the_device():
    padded, lengths = demitasse.tensor(A, device="cuda", requires_grad=True), [2, 4, 1, 3]
    packed = rnn.pack_padded_sequence(padded, lengths, enforce_sorted=False)
    wanted = torch.nn.utils.rnn.pack_padded_sequence(torch.tensor(A), lengths, enforce_sorted=False)
    assert_allclose(packed.data.detach().cpu(), wanted.data)
    assert [each.is_cuda for each in packed] == [True, False, True, True]
    rnn.pad_packed_sequence(packed)[0].sum().backward()
    assert_allclose(padded.grad.cpu(), np.arange(4)[:, None] < lengths)


@real
def test_a_consumer_on_another_stream_waits():
    x = demitasse.ones(4096, 4096, device="cuda")
    product = x @ x
    capsule_stream = torch.cuda.Stream()
    seen = torch.from_dlpack(product.__dlpack__(stream=capsule_stream.cuda_stream))
    with torch.cuda.stream(capsule_stream):
        assert seen.min().item() == 4096


@real
def test_cupy_shares_the_memory_both_ways():
    cupy = pytest.importorskip("cupy")
    x = demitasse.zeros(3, device="cuda")
    demitasse.asarray(x)[0] = 1
    cupy.asarray(x)[1] = 2
    demitasse.as_tensor(demitasse.asarray(x))[2] = 3
    assert x.tolist() == [1, 2, 3]


@real
def test_the_chainer_bridges_follow_to_the_gpu():
    cupy = pytest.importorskip("cupy")
    from demitasse.chainer import LinkAsTorchModel, TorchModule

    link = TorchModule(torch.nn.Linear(4, 1)).to_device("@cupy:0")
    link(cupy.asarray(A[:1])).backward()
    assert_allclose(link.module.weight.grad.cpu(), A[:1])
    module = LinkAsTorchModel(sys.modules["chainer"].links.Linear(4, 1)).cuda()
    module(torch.tensor(A[:1]).cuda()).sum().backward()
    assert_allclose(module.W.grad.cpu(), A[:1])


def test_read_only_memory_is_never_written_on_a_gpu():
    original = demitasse.astensor(demitasse.ones(3).cuda())
    shared = _cuda.share(original, 0, is_read_only=True)
    with pytest.raises(RuntimeError, match="read-only"):
        shared += 1
    with pytest.raises(BufferError, match="read-only"):
        demitasse.astensor(shared)
    torch.from_dlpack(shared.__dlpack__()).zero_()
    assert (shared + 1).cpu().tolist() == [2, 2, 2] and original.tolist() == [1, 1, 1]
