import copy

import numpy as np
import pytest
import torch

from demitasse.chainer import LinkAsTorchModel

import chainer  # isort: skip
from chainer import functions, links  # isort: skip

X = np.random.default_rng(0).standard_normal((16, 3)).astype("f")


class Stack(chainer.ChainList):
    def forward(self, x):
        for link in self:
            x = link(x)
        return x


def network():
    np.random.seed(0)
    first, second = links.Linear(3, 3), links.Linear(3, 3)
    second.W = first.W
    return chainer.Sequential(links.Linear(3, 3), links.BatchNormalization(3), functions.tanh, Stack(first, second))


def trained_in_chainer(link, passes=1):
    for _ in range(10):
        link.cleargrads()
        for _ in range(passes):
            functions.mean_squared_error(link(X), X).backward()
        # Chainer's own optimizers would step a tied weight twice.
        for parameter in {id(each): each for each in link.params() if each is not link[0].b}.values():
            parameter.array -= 0.1 * parameter.grad
    return link


def trained_in_torch(model, passes=1, dtype=torch.float32):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(10):
        optimizer.zero_grad()
        for x in torch.utils.data.DataLoader(torch.tensor(X, dtype=dtype).repeat(passes, 1), len(X)):
            torch.nn.functional.mse_loss(model(x), x).backward()
        optimizer.step()
    return model


def frozen(link):
    chainer.optimizers.SGD().setup(link)
    link[0].b.update_rule.enabled = False
    return link


def state(link):
    saved = chainer.serializers.DictionarySerializer()
    saved.save(link)
    return saved.target


def assert_same_state(found, wanted):
    assert state(found).keys() == state(wanted).keys()
    for name, value in state(wanted).items():
        np.testing.assert_allclose(state(found)[name], value, rtol=1e-3, atol=1e-5, err_msg=name)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_accumulated_tied_and_frozen_weights_train_as_in_chainer(dtype):
    link = frozen(network())
    trained_in_torch(LinkAsTorchModel(link).to(dtype), passes=2, dtype=dtype)
    assert_same_state(link, trained_in_chainer(network(), passes=2))
    assert link[1].avg_mean.dtype.itemsize == dtype.itemsize


def test_the_state_dict_carries_weights_and_statistics():
    trained, fresh = trained_in_chainer(network()), network()
    trained[1].N = 7
    saved = LinkAsTorchModel(trained).state_dict()
    assert saved.keys() == {name.replace("/", ".") for name in state(trained)}
    LinkAsTorchModel(fresh).load_state_dict(saved)
    assert_same_state(fresh, trained)


def test_eval_is_chainers_test_mode():
    link = trained_in_chainer(network())
    with chainer.using_config("train", False):
        wanted = link(X).array
    with torch.no_grad():
        np.testing.assert_allclose(LinkAsTorchModel(link).eval()(torch.tensor(X)), wanted)


def test_it_is_a_true_autograd_function():
    class Two(chainer.Chain):
        def forward(self, pair, *, factor):
            product = functions.exp(pair[0] * pair[1]) * factor
            return {"product": product, "again": product, "first": pair[0]}

    model, inputs = LinkAsTorchModel(Two()), torch.randn(2, 3, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda x: tuple(model([x[0], x[1]], factor=2).values()), inputs)


def test_a_deep_copy_trains_alone():
    link = frozen(network())
    twin = trained_in_torch(copy.deepcopy(LinkAsTorchModel(link)))
    assert_same_state(link, network())
    assert_same_state(twin.link, trained_in_chainer(network()))


def test_an_array_that_chainer_replaces_is_followed():
    link = links.Linear(3, 1, nobias=True)
    model = LinkAsTorchModel(link)
    link.W.array = np.ones((1, 3), "f")
    assert model(torch.ones(1, 3)).item() == model.W.sum().item() == 3


def test_a_link_without_shapes_must_run_once():
    with pytest.raises(ValueError, match="run the link once"):
        LinkAsTorchModel(links.Linear(None, 2))
