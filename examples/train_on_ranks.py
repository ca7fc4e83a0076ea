"""Trains one classifier on any number of processes, and resumes from its checkpoint if there is one.

torchrun --nproc-per-node=2 examples/train_on_ranks.py checkpoint.minidb
"""

import os
import sys

import numpy as np

from caffe2.python import brew, core, data_parallel_model, model_helper, optimizer, workspace
from demitasse import env

STEPS, BATCH = 100, 96


def forward(model, loss_scale):
    hidden = brew.relu(model, brew.fc(model, "points", "hidden", 2, 32), "hidden")
    _, loss = model.net.SoftmaxWithLoss([brew.fc(model, hidden, "scores", 32, 2), "label"], ["softmax", "loss"])
    return [model.net.Scale(loss, "scaled_loss", scale=loss_scale)]


def feed(step):
    """This rank's share of a batch of points, each labelled by whether it lies in a circle."""
    batch = np.random.default_rng(step).normal(size=(BATCH, 2)).astype(np.float32)
    points = batch[env.get_rank() :: env.get_world_size()]
    workspace.FeedBlob("cpu_0/points", points)
    workspace.FeedBlob("cpu_0/label", (np.linalg.norm(points, axis=1) < 1.2).astype(np.int32))


def database(kind, blobs, path, **arguments):
    operator = core.CreateOperator(kind, blobs, [], db=path, db_type="minidb", absolute_path=True, **arguments)
    workspace.RunOperatorOnce(operator)


def main(checkpoint):
    model = model_helper.ModelHelper("circle")
    data_parallel_model.Parallelize_CPU(
        model,
        input_builder_fun=lambda model: None,
        forward_pass_builder_fun=forward,
        optimizer_builder_fun=lambda model: optimizer.build_sgd(model, 0.1, momentum=0.9),
        devices=[0],
    )
    feed(0)
    data_parallel_model.RunInitNet(model)
    if env.get_rank() == 0 and os.path.exists(checkpoint):
        database("Load", [], checkpoint, load_all=True)
    data_parallel_model.FinalizeAfterCheckpoint(model)

    for step in range(workspace.FetchBlob("optimizer_iteration").item(), STEPS):
        feed(step)
        workspace.RunNet(model.net)
        if env.get_rank() == 0 and step % 10 == 9:
            print(f"step {step + 1}: loss {workspace.FetchBlob('cpu_0/loss'):.4f}")
            # A crash while saving must not cost the last checkpoint.
            database("Save", list(data_parallel_model.GetCheckpointParams(model)), f"{checkpoint}.new")
            os.replace(f"{checkpoint}.new", checkpoint)


if __name__ == "__main__":
    main(sys.argv[1])
