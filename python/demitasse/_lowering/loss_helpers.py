"""Helpers for the private nodes that losses lower to. All but the first are differentiated by PyTorch."""

import torch
import torch.nn.functional as F
from torch import Tensor


def row_shares(rows: int, weights: Tensor | None, scale: float, by_batch: bool) -> Tensor | float:
    """The factor on each row's loss, as a number or a column."""
    if weights is None:
        return scale / max(rows, 1)
    total = weights.sum()
    return weights.reshape(-1, 1) * torch.where(total == 0, 0, scale / (max(rows, 1) if by_batch else total))


def cross_entropy(
    logits: Tensor, labels: Tensor, weights: Tensor | None = None, *, scale: float, by_batch: bool
) -> tuple[Tensor, Tensor]:
    """The probabilities of a matrix of logits, and the loss for one class in each row."""
    logarithms = logits.log_softmax(1, dtype=torch.float32)
    terms = logarithms.gather(1, labels.reshape(-1, 1).long())
    return logarithms.exp().type_as(logits), (terms * row_shares(len(logits), weights, -scale, by_batch)).sum()


def cross_entropy_gradient(
    probabilities: Tensor, labels: Tensor, dloss: Tensor, weights: Tensor | None = None, *, scale: float, by_batch: bool
) -> Tensor:
    labels = labels.reshape(-1, 1).long()
    errors = probabilities.scatter_add(1, labels, torch.full_like(labels, -1, dtype=probabilities.dtype))
    return errors.mul_(dloss.reshape([]) * row_shares(len(errors), weights, scale, by_batch))


def huber_sum(errors: Tensor, weights: Tensor, beta: float) -> Tensor:
    return (F.smooth_l1_loss(errors, torch.zeros_like(errors), reduction="none", beta=beta) * weights).sum()


def smooth_l1_loss(x: Tensor, target: Tensor, inside: Tensor, outside: Tensor, beta: float, scale: float) -> Tensor:
    errors = inside.flatten() * (x.flatten() - target.flatten())
    return huber_sum(errors, outside.flatten(), beta) * (scale / max(len(x) if x.dim() else 1, 1))


def select_smooth_l1_loss(
    x: Tensor, target: Tensor, locations: Tensor, normalizer: Tensor, beta: float, scale: float
) -> Tensor:
    image, channel, row, column = locations.reshape(-1, 4, 1).long().unbind(1)
    found = x[image, channel + torch.arange(4, device=x.device), row, column]
    return huber_sum(found - target.reshape(-1, 4), scale / normalizer.reshape([]).clamp(min=1), beta)


def sigmoid_cross_entropy_loss(x: Tensor, targets: Tensor, scale: float, normalize: bool) -> Tensor:
    is_counted = targets.flatten() != -1
    x = torch.where(is_counted, x.flatten(), 0)
    terms = F.binary_cross_entropy_with_logits(x, targets.flatten().type_as(x), reduction="none")
    return (terms * is_counted).sum() * (scale / is_counted.sum().clamp(min=1) if normalize else scale)


def sigmoid_focal_loss(
    x: Tensor, labels: Tensor, normalizer: Tensor, classes: int, scale: float, gamma: float, alpha: float
) -> Tensor:
    x = x.unflatten(1, (x.shape[1] // classes, classes))
    labels = labels.reshape(*x.shape[:2], 1, *x.shape[3:])
    is_object = labels == torch.arange(1, classes + 1, device=x.device).reshape(-1, 1, 1)
    right = torch.where(labels >= 0, torch.where(is_object, x, -x), 0)
    terms = (gamma * F.logsigmoid(-right)).exp() * F.logsigmoid(right) * torch.where(is_object, alpha, 1 - alpha)
    return (terms * (labels >= 0)).sum() * (-scale / normalizer.reshape([]).clamp(min=1))


def softmax_focal_loss(
    x: Tensor, labels: Tensor, normalizer: Tensor, classes: int, scale: float, gamma: float, alpha: float
) -> tuple[Tensor, Tensor]:
    """The loss, and the probabilities."""
    logarithms = x.unflatten(1, (x.shape[1] // classes, classes)).log_softmax(2)
    labels = labels.reshape(*logarithms.shape[:2], 1, *x.shape[2:]).long()
    right = torch.where(labels >= 0, logarithms.gather(2, labels.clamp(min=0)), 0)
    miss = (-right.expm1()).clamp(min=torch.finfo(x.dtype).tiny)
    terms = miss**gamma * right * torch.where(labels > 0, alpha, 1 - alpha)
    return terms.sum() * (-scale / normalizer.reshape([]).clamp(min=1)), logarithms.exp().flatten(1, 2)
