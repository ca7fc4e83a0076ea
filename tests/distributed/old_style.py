"""A data-parallel program in Caffe2's own API, which also runs on the original. It saves its weights to a file."""

import sys

import numpy as np

from caffe2.python import brew, core, data_parallel_model, model_helper, optimizer, workspace

BATCH = 12


def build(devices, hook=None, width=8, norm=False, **options):
    def given(seed, *shape):
        return "GivenTensorFill", {"values": np.random.RandomState(seed).normal(0, shape[1] ** -0.5, shape).ravel()}

    def forward(model, loss_scale):
        hidden = brew.conv(model, "data", "conv", 2, 3, 3, weight_init=given(1, 3, 2, 3, 3))
        if norm:
            hidden = brew.spatial_bn(model, hidden, "norm", 3, is_test=False)
        if hook:
            hidden = model.net.Python(hook, hook)(hidden, "hooked")
        for layer, sizes in enumerate([(12, width), (width, width), (width, 3)]):
            hidden = brew.fc(model, hidden, f"fc{layer}", *sizes, weight_init=given(layer, *sizes[::-1]))
            hidden = model.net.Tanh(hidden, f"tanh{layer}")
        _, loss = model.net.SoftmaxWithLoss([hidden, "label"], ["softmax", "loss"])
        return [model.net.Scale(loss, "scaled_loss", scale=loss_scale)]

    def update(model):
        optimizer.add_weight_decay(model, 0.01)
        return optimizer.build_sgd(model, 0.1, momentum=0.9, policy="step", stepsize=2, gamma=0.5)

    model = model_helper.ModelHelper("classifier")
    options.setdefault("cpu_device", True)
    parallelize = data_parallel_model.Parallelize_CPU if options["cpu_device"] else data_parallel_model.Parallelize_GPU
    parallelize(model, lambda model: None, forward, optimizer_builder_fun=update, devices=devices, **options)
    feed(model, 0)
    data_parallel_model.RunInitNet(model)
    return model


def feed(model, step):
    shard, shards = (model._rendezvous["shard_id"], model._rendezvous["num_shards"]) if model._rendezvous else (0, 1)
    random = np.random.RandomState(step)
    batch = {"data": random.randn(BATCH, 2, 4, 4).astype(np.float32), "label": random.randint(0, 3, BATCH, np.int32)}
    for name, array in batch.items():
        parts = np.split(np.split(array, shards)[shard], len(model._devices))
        for index, device in enumerate(model._devices):
            option = core.DeviceOption(model._device_type, device)
            workspace.FeedBlob(f"{model._device_prefix}_{device}/{name}", parts[index], option)


def train(model, steps):
    """The weights of the last device that has its own, as one vector."""
    for step in steps:
        feed(model, step)
        data_parallel_model.RunNet(model, 1)
    namescope = str(model.params[-1]).split("/")[0]
    return np.concatenate([workspace.FetchBlob(param).ravel() for param in model.GetParams(namescope)])


if __name__ == "__main__":
    np.save(sys.argv[1], train(build([0, 1]), range(5)))
