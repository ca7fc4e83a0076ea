"""Prediction with a conditional random field."""

from typing import Any

from caffe2.python import core
from caffe2.python.crf import CRFWithLoss


def apply_crf(init_net: core.Net, net: core.Net, transitions: Any, predictions: Any, num_classes: int) -> Any:
    """Swaps scores within each step so that the best ones lie on the likeliest path."""
    scores = CRFWithLoss.pad_predictions(predictions, init_net, net, num_classes)
    swapped = net.SwapBestPath([scores, net.ViterbiPath([scores, transitions])])
    return net.Slice(net.RemovePadding(swapped), starts=[0, 0], ends=[-1, num_classes])


def crf_update_predictions(model: Any, crf_with_loss: CRFWithLoss, classes: Any) -> Any:
    return apply_crf(model.param_init_net, model.net, crf_with_loss.transitions, classes, crf_with_loss.num_classes)
