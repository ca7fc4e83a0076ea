"""Trains a Chainer link on scikit-learn's digits with PyTorch's optimizer, and then tests it in Chainer."""

import torch
from sklearn.datasets import load_digits

from demitasse.chainer import LinkAsTorchModel

import chainer  # isort: skip

images, labels = load_digits(return_X_y=True)
images = (images / 16).astype("float32")

link = chainer.Sequential(chainer.links.Linear(64, 64), chainer.functions.relu, chainer.links.Linear(64, 10))
model = LinkAsTorchModel(link)
optimizer = torch.optim.Adam(model.parameters(), 0.01)
batches = torch.utils.data.DataLoader(list(zip(images[::2], labels[::2], strict=True)), 32, shuffle=True)
for _ in range(15):
    for x, label in batches:
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(x), label).backward()
        optimizer.step()

guesses = link(images[1::2]).array.argmax(1)
print(f"held-out accuracy in Chainer: {(guesses == labels[1::2]).mean():.1%}")
