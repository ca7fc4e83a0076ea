import copy
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn

from demitasse.chainer import TorchModule

import chainer  # isort: skip

X = np.random.default_rng(0).standard_normal((16, 3)).astype("f")


def network():
    torch.manual_seed(0)
    layers = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Tanh(), nn.Linear(3, 3), nn.Linear(3, 3))
    layers[4].weight = layers[3].weight
    layers[0].bias.requires_grad = False
    return layers


def loss_of(module):
    x = torch.tensor(X, dtype=module[0].weight.dtype)
    return ((module(x) - x) ** 2).mean()


def trained_in_torch(module, steps=10, passes=1):
    optimizer = torch.optim.SGD(module.parameters(), 0.1, momentum=0.9, weight_decay=0.01)
    for _ in range(steps):
        optimizer.zero_grad()
        for _ in range(passes):
            loss_of(module).backward()
        optimizer.step()
    return module


def momentum(link):
    optimizer = chainer.optimizers.MomentumSGD(0.1, 0.9).setup(link)
    optimizer.add_hook(chainer.optimizer_hooks.WeightDecay(0.01))
    return optimizer


def assert_same_state(found, wanted):
    torch.testing.assert_close(found.state_dict(), wanted.state_dict(), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_accumulated_tied_and_frozen_weights_train_as_in_torch(dtype):
    module = network()
    link = TorchModule(module)
    module.to(dtype)
    optimizer = momentum(link)
    for _ in range(10):
        link.cleargrads()
        for _ in range(2):
            loss_of(module).backward()
        optimizer.update()
    assert_same_state(module, trained_in_torch(network().to(dtype), passes=2))
    assert module[0].bias.grad is None


def test_the_trainer_trains_it_through_a_chainer_loss(tmp_path):
    module = network()
    link = TorchModule(module)
    updater = chainer.training.StandardUpdater(
        chainer.iterators.SerialIterator(X, len(X), shuffle=False),
        momentum(link),
        loss_func=lambda x: chainer.functions.mean_squared_error(link(x), x),
    )
    chainer.training.Trainer(updater, (10, "iteration"), out=str(tmp_path)).run()
    assert_same_state(module, trained_in_torch(network()))


def test_gradients_reach_chainer_variables_and_the_mode_is_chainers():
    module, variable = network(), chainer.Variable(X)
    with chainer.using_config("train", False):
        chainer.functions.sum(TorchModule(module)(variable * 2) ** 2).backward()
    assert module.training and module[1].num_batches_tracked == 0
    x = torch.tensor(X, requires_grad=True)
    (network().eval()(x * 2) ** 2).sum().backward()
    np.testing.assert_allclose(variable.grad, x.grad, rtol=1e-5, atol=1e-6)


def test_serializers_carry_weights_and_statistics(tmp_path):
    trained, fresh = trained_in_torch(network()), network()
    chainer.serializers.save_npz(tmp_path / "link.npz", TorchModule(trained))
    chainer.serializers.load_npz(tmp_path / "link.npz", TorchModule(fresh))
    assert_same_state(fresh, trained)


def test_children_are_kept_under_names_that_a_link_can_have():
    outer = nn.Module()
    outer.module, outer.layers = nn.Linear(1, 1, bias=False), nn.ModuleList([nn.ReLU(), nn.Linear(1, 1, bias=False)])
    assert sorted(dict(TorchModule(outer).namedparams())) == ["/layers/1/weight", "/wrapped_module/weight"]


def test_a_deep_copy_shares_with_its_own_module_alone():
    link = TorchModule(network())
    twin = copy.deepcopy(link)
    getattr(twin, "3").weight.array = np.ones((3, 3), "f")
    assert twin.module[4].weight.sum() == 9
    assert_same_state(link.module, network())


def test_a_backward_pass_after_an_update_is_refused():
    module = network()
    optimizer, loss = momentum(TorchModule(module)), loss_of(module)
    optimizer.update()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_the_import_adds_one_name_to_numpy():
    script = "import numpy as n, torch; a = set(vars(n)); import demitasse.chainer, chainer; print(*set(vars(n)) - a)"
    added = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert {name for name in added if f"numpy.{name}" not in sys.modules} <= {"sctypes"}
