"""A linear-chain conditional random field, whose scores are `[steps, classes]`."""

from typing import Any

import numpy as np

from caffe2.python import core, recurrent

# The score of what cannot happen.
_IMPOSSIBLE = -1000.0


def _log_sum_exp(net: core.Net, scores: Any, axis: int) -> Any:
    """Along one axis, which stays with a size of one."""
    peak = net.StopGradient(net.ReduceMax(scores, axes=[axis]))
    return net.Add([net.Log(net.ReduceSum(net.Exp(net.Sub([scores, peak])), axes=[axis])), peak])


def _rows(net: core.Net, blob: Any, first: int, dropped_at_end: int) -> Any:
    return net.RemovePadding(blob, padding_width=first, end_padding_width=dropped_at_end)


def _rows_of_sequences(net: core.Net, path: Any, lengths: Any) -> Any:
    """Positions in a padded path that give each sequence its own copy of the first and the last row."""
    one = net.Const(1, dtype=np.int32)
    lengths = net.Cast(lengths, to="int32")
    steps = net.Range([one, net.Add([net.SumElementsInt(lengths), one])])
    first = net.Const(0, dtype=np.int32)
    last = net.Sub([net.Cast(net.Size(path), to="int32"), one])
    return net.AddPadding([steps, lengths, first, last], 2, padding_width=1)[0]


class CRFWithLoss:
    """The parameter `transitions` scores each pair of neighbouring labels, with two more for the start and the end."""

    def __init__(self, model: Any, num_classes: int, transitions_blob: Any = None) -> None:
        self.model, self.num_classes, self.num_classes_padded = model, num_classes, num_classes + 2
        self.transitions = transitions_blob or model.param_init_net.UniformFill(
            [], "crf_transitions", shape=[self.num_classes_padded] * 2, min=-1.0, max=1.0
        )
        model.params.append(self.transitions)

    def crf_loss(self, predictions: Any, labels: Any, seq_lengths: Any = None) -> Any:
        """The negative log-likelihood of `labels`.

        With `seq_lengths`, the steps are those of several sequences in a row, and the loss is their sum. Any steps
        after the last sequence are padding.
        """
        net, init_net, size = self.model.net, self.model.param_init_net, self.num_classes_padded
        scores = self.pad_predictions(predictions, init_net, net, self.num_classes)
        path = self.pad_labels(labels, init_net, net, self.num_classes)
        if seq_lengths is not None:
            # Every path goes from one sequence's end to the next one's start, so that transition's score cancels.
            rows = _rows_of_sequences(net, path, seq_lengths)
            scores = net.EnsureDense(scores).Gather(rows)
            path = net.Gather([path, rows])
        marks = net.StopGradient(net.OneHot([path, net.Const([size], dtype=np.int64)]))
        pairs = net.StopGradient(net.MatMul([_rows(net, marks, 0, 1), _rows(net, marks, 1, 0)], trans_a=1))
        path_score = net.Add(
            [net.SumElements(net.Mul(terms)) for terms in ([scores, marks], [self.transitions, pairs])]
        )

        start = net.Slice(scores, starts=[0, 0], ends=[1, -1])
        ends = self.build_crf_net(net.ExpandDims(_rows(net, scores, 1, 0), dims=[1]), start, self.transitions)
        return net.Sub([net.SumElements(_log_sum_exp(net, ends, 2)), path_score], "crf_loss")

    def build_crf_net(self, input_blob: Any, initial_state: Any, transitions: Any) -> Any:
        """The forward algorithm on `[steps, 1, labels]`: the log-sum of all paths that end in each label."""
        step = core.Net("crf_step")
        scores, totals = step.AddScopedExternalInputs("input_t", "cell_t_prev")
        paths = step.Add([step.Transpose(totals, axes=[0, 2, 1]), transitions])
        new_totals = step.Add([_log_sum_exp(step, paths, 1), scores], "crf_net/cell_t")
        sequence, state, links = [(scores, input_blob)], [(totals, initial_state)], {totals: new_totals}
        return recurrent.recurrent_net(self.model.net, step, sequence, state, links, None, "crf_net", [1])[1]

    def update_predictions(self, classes: Any) -> Any:
        """Swaps scores within each step so that the best ones lie on the likeliest path."""
        from caffe2.python.crf_predict import crf_update_predictions

        return self.model.net.Copy(crf_update_predictions(self.model, self, classes), "post_crf_classes")

    @staticmethod
    def pad_labels(labels: Any, init_net: core.Net, net: core.Net, num_classes: int) -> Any:
        """The labels between those for the start and the end."""
        start, end = (init_net.Const([label], dtype=np.int64) for label in (num_classes, num_classes + 1))
        return net.Concat([start, net.Cast(labels, to="int64"), end], 2, axis=0)[0]

    @staticmethod
    def pad_predictions(predictions: Any, init_net: core.Net, net: core.Net, num_classes: int) -> Any:
        """The scores with two more classes, which are certain at a new first and last step and impossible between."""
        ends = np.where(np.eye(2, num_classes + 2, num_classes), 0, _IMPOSSIBLE)
        column = net.ConstantFill(net.Slice(predictions, starts=[0, 0], ends=[-1, 1]), value=_IMPOSSIBLE)
        wide = net.Concat([predictions, column, column], 2, axis=1)[0]
        return net.Concat([init_net.Const(ends[:1]), wide, init_net.Const(ends[1:])], 2, axis=0)[0]
