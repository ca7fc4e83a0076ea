"""When and where memory is given back."""

import sys
import threading

import numpy as np
import pytest
import torch

import demitasse as flow

HOLDERS = [lambda t: t[1:], flow.Tensor.numpy, flow.Tensor.__dlpack__, memoryview, torch.from_dlpack, flow.nn.Parameter]


def watched():
    tensor, calls = flow.from_numpy(np.ones(3)), []
    tensor._register_storage_delete_hook(lambda: calls.append(True))
    return tensor, calls


@pytest.mark.parametrize("hold", [*HOLDERS, lambda tensor: tensor[1:].share_memory_()])
def test_hook_fires_once_after_the_last_holder(hold):
    tensor, calls = watched()
    holder = hold(tensor)
    del tensor
    assert not calls
    del holder
    flow.zeros(1)
    assert calls == [True]


@pytest.mark.parametrize("hold", HOLDERS)
def test_release_on_another_thread(hold):
    tensor, calls = watched()
    holders = [hold(tensor)]
    del tensor
    thread = threading.Thread(target=holders.clear)
    thread.start()
    thread.join()
    flow.zeros(1)
    assert calls == [True]


def test_hook_that_raises_is_reported_and_disturbs_nothing(monkeypatch):
    reported = []
    monkeypatch.setattr(sys, "unraisablehook", lambda details: reported.append(details.exc_type))

    def doomed():
        tensor = flow.ones(1)
        tensor._register_storage_delete_hook(lambda: 1 / 0)
        return tensor

    with pytest.raises(KeyError):
        print(doomed(), {}["missing"])
    assert reported == [ZeroDivisionError]


def test_release_after_a_fork_and_at_exit(run_python):
    assert run_python("""
        import functools, os, sys, threading, numpy, torch, demitasse
        from caffe2.python import workspace
        tensor = demitasse.from_numpy(numpy.ones(3))
        tensor._register_storage_delete_hook(functools.partial(os.write, 1, b"released "))
        export, capsule = torch.from_dlpack(tensor), demitasse.from_dlpack(torch.ones(2)).__dlpack__()
        workspace.FeedBlob("x", torch.ones(2))
        if os.fork() == 0:
            del tensor, export, capsule
            workspace.ResetWorkspace()
            sys.exit()
        print(os.wait()[1], flush=True)
        del tensor
    """) in (["0"], ["0", "released"])


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_million_exchanges_leave_memory_flat(run_python):
    [growth] = run_python("""
        import numpy, demitasse
        def resident_after(rounds):
            for _ in range(rounds):
                demitasse.from_dlpack(demitasse.from_numpy(numpy.ones(4)).__dlpack__()).numpy()
            return int(open("/proc/self/statm").read().split()[1]) * 4096
        before = resident_after(1000)
        print(resident_after(250_000) - before)
    """)
    assert int(growth) < 1 << 20
