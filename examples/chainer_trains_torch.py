"""Trains a PyTorch module on scikit-learn's digits with Chainer's trainer, and then tests it in PyTorch."""

import tempfile

import torch
from sklearn.datasets import load_digits

from demitasse.chainer import TorchModule

import chainer  # isort: skip

images, labels = load_digits(return_X_y=True)
images, labels = (images / 16).astype("float32"), labels.astype("int32")

torch.manual_seed(0)
module = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, 10))
optimizer = chainer.optimizers.Adam(0.01).setup(chainer.links.Classifier(TorchModule(module)))
batches = chainer.iterators.SerialIterator(chainer.datasets.TupleDataset(images[::2], labels[::2]), 32)
with tempfile.TemporaryDirectory() as folder:
    chainer.training.Trainer(chainer.training.StandardUpdater(batches, optimizer), (15, "epoch"), out=folder).run()

guesses = module(torch.from_numpy(images[1::2])).argmax(1).numpy()
print(f"held-out accuracy in PyTorch: {(guesses == labels[1::2]).mean():.1%}")
