"""Trains a small convolutional network on handwritten digits, saves it, loads it again and tests it.

    pip install scikit-learn matplotlib tqdm
    python examples/train_digits.py --output digits_model

The data are scikit-learn's copy of the UCI optical digits (Alpaydin and Kaynak).
"""

import argparse
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray
from sklearn.datasets import load_digits
from tqdm import trange

import demitasse
from caffe2.python import brew, core, optimizer, workspace
from caffe2.python.model_helper import ModelHelper

BATCH = 32


def add_network(model: ModelHelper, is_test: bool) -> core.BlobReference:
    features = "data"
    for name, inputs, outputs in ("first", 1, 16), ("second", 16, 32):
        features = brew.conv(model, features, name, inputs, outputs, kernel=3, pad=1, no_bias=True)
        features = brew.spatial_bn(model, features, f"{name}_norm", outputs, is_test=is_test)
        features = brew.relu(model, features, f"{name}_relu")
    features = brew.max_pool(model, features, "pool", kernel=2, stride=2)
    return brew.fc(model, features, "logits", 32 * 4 * 4, 10)


def train(images: NDArray[np.float32], labels: NDArray[np.int32], epochs: int) -> list[float]:
    """Leaves the parameters in the workspace, and returns the loss of each step."""
    model = ModelHelper("train")
    _, loss = model.SoftmaxWithLoss([add_network(model, is_test=False), "label"], ["probabilities", "loss"])
    model.AddGradientOperators([loss])
    optimizer.add_weight_decay(model, 1e-4)
    optimizer.build_sgd(model, 0.02, momentum=0.9, policy="exp", gamma=0.995)

    model.param_init_net.set_rand_seed(1)
    workspace.RunNetOnce(model.param_init_net)
    workspace.CreateNet(model.net, input_blobs=["data", "label"])
    random, losses = np.random.default_rng(1), []
    for _ in (progress := trange(epochs, unit="epoch")):
        for batch in np.array_split(random.permutation(len(images)), len(images) // BATCH):
            workspace.FeedBlob("data", images[batch])
            workspace.FeedBlob("label", labels[batch])
            workspace.RunNet(model.net)
            losses.append(float(workspace.FetchBlob(loss)))
        progress.set_postfix(loss=f"{losses[-1]:.4f}")
    return losses


def save(folder: Path) -> None:
    """Writes the net for inference, and one that fills its parameters and batch statistics."""
    model, init_net = ModelHelper("digits"), core.Net("digits_init")
    model.net.AddExternalInput("data")
    model.net.AddExternalOutput(brew.softmax(model, add_network(model, is_test=True), "probabilities"))
    for parameter in model.GetAllParams():
        values = workspace.FetchBlob(parameter)
        init_net.GivenTensorFill([], parameter, shape=values.shape, values=values.ravel())
    (folder / "init_net.pb").write_bytes(init_net.Proto().SerializeToString())
    (folder / "predict_net.pb").write_bytes(model.net.Proto().SerializeToString())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--output", type=Path, default="digits_model", help="the folder for the nets and the plot")
    parser.add_argument("--epochs", type=int, default=10)
    arguments = parser.parse_args()
    arguments.output.mkdir(parents=True, exist_ok=True)

    digits = load_digits()
    images, labels = (digits.images[:, None] / 16).astype(np.float32), digits.target.astype(np.int32)
    held_out = np.arange(len(images)) % 5 == 0
    losses = train(images[~held_out], labels[~held_out], arguments.epochs)
    save(arguments.output)

    figure = Figure()
    figure.add_subplot(xlabel="step", ylabel="training loss", yscale="log").plot(losses)
    figure.savefig(arguments.output / "loss.png")

    probabilities = np.asarray(demitasse.load(arguments.output)(images[held_out]))
    accuracy = np.mean(probabilities.argmax(axis=1) == labels[held_out])
    print(f"saved in {arguments.output}; held-out accuracy {accuracy:.1%}")


if __name__ == "__main__":
    main()
