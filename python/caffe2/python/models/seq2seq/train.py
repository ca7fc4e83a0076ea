"""Trains a translation model on a parallel corpus. Run it with `-m`."""

import argparse
import contextlib
import logging
import math
import random
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from caffe2.python import core, workspace
from caffe2.python.models.seq2seq import _options, seq2seq_util
from caffe2.python.models.seq2seq._vocabulary import EOS_ID, GO_ID, PAD_ID, read_sentences
from caffe2.python.models.seq2seq.seq2seq_model_helper import Seq2SeqModelHelper

logger = logging.getLogger(__name__)

# The tokens of a sentence and of its translation.
_Pair: TypeAlias = tuple[Sequence[int], Sequence[int]]


class Batch(NamedTuple):
    """The blobs that a step reads. Tokens and weights are `[steps, batch]`."""

    encoder_inputs: NDArray[np.int32]
    encoder_lengths: NDArray[np.int32]
    decoder_inputs: NDArray[np.int32]
    decoder_lengths: NDArray[np.int32]
    targets: NDArray[np.int32]
    target_weights: NDArray[np.float32]


def _padded(sentences: Sequence[Sequence[int]]) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
    """A column for each sentence, and the sentences' lengths."""
    lengths = np.array([len(sentence) for sentence in sentences], np.int32)
    columns = np.full([lengths.max(), len(sentences)], PAD_ID, np.int32)
    for column, sentence in enumerate(sentences):
        columns[: len(sentence), column] = sentence
    return columns, lengths


def prepare_batch(batch: Sequence[_Pair]) -> Batch:
    """The encoder reads each source backwards. The decoder reads the target after <GO>, and must end it with <EOS>."""
    sources, source_lengths = _padded([source[::-1] for source, _ in batch])
    prompts, target_lengths = _padded([[GO_ID, *target] for _, target in batch])
    targets, _ = _padded([[*target, EOS_ID] for _, target in batch])
    return Batch(sources, source_lengths, prompts, target_lengths, targets, (targets != PAD_ID).astype(np.float32))


def gen_batches(
    source_corpus: str,
    target_corpus: str,
    source_vocab: Mapping[str, int],
    target_vocab: Mapping[str, int],
    batch_size: int,
    max_length: int | None,
) -> list[list[_Pair]]:
    """Batches of sentences of similar length, in random order. The longest pair is repeated to fill its batch.

    A pair is left out if either sentence is empty or longer than `max_length`.
    """
    sources = [seq2seq_util.get_numberized_sentence(line, source_vocab) for line in read_sentences(source_corpus)]
    targets = [seq2seq_util.get_numberized_sentence(line, target_vocab) for line in read_sentences(target_corpus)]
    if any(sources[len(targets) :]) or any(targets[len(sources) :]):
        raise ValueError(f"{source_corpus} has {len(sources)} lines, but {target_corpus} has {len(targets)}")
    limit = math.inf if max_length is None else max_length
    pairs: list[_Pair] = [
        pair for pair in zip(sources, targets, strict=False) if all(0 < len(s) <= limit for s in pair)
    ]
    pairs.sort(key=lambda pair: (len(pair[0]), len(pair[1])))
    pairs += pairs[-1:] * (-len(pairs) % batch_size)
    batches = [pairs[start : start + batch_size] for start in range(0, len(pairs), batch_size)]
    random.shuffle(batches)
    return batches


class Seq2SeqModelCaffe2:
    """A model in the current workspace, trained by SGD with clipped gradients.

    After `initialize_from_scratch`, `model.net` trains on the blobs of a `Batch`, and `forward_net` finds their loss.
    """

    def __init__(
        self,
        model_params: Mapping[str, Any],
        source_vocab_size: int,
        target_vocab_size: int,
        num_gpus: int = 1,
        num_cpus: int = 1,
    ) -> None:
        if num_gpus > 1:
            logger.warning("num_gpus is %d, but each batch runs whole on the first GPU", num_gpus)
        self._device = core.DeviceOption(workspace.GpuDeviceType) if num_gpus else None
        self.model_params = model_params
        self.encoder_params = model_params["encoder_type"]
        self.batch_size = model_params["batch_size"]
        self.source_vocab_size = source_vocab_size
        self.target_vocab_size = target_vocab_size
        self.num_gpus = num_gpus
        self.num_cpus = num_cpus

    def initialize_from_scratch(self) -> None:
        """Builds both nets, and fills the parameters at random."""
        with core.DeviceScope(self._device) if self._device else contextlib.nullcontext():
            self._build_nets()
        workspace.RunNetOnce(self.model.param_init_net)
        for net in self.model.net, self.forward_net:
            workspace.CreateNet(net, input_blobs=list(Batch._fields))

    def _build_nets(self) -> None:
        self.model = self._new_model(init_params=True)
        self.model.AddGradientOperators(self.model_build_fun(self.model))
        self.norm_clipped_grad_update(self.model, "norm_clipped_grad_update")
        self.norm_clipped_sparse_grad_update(self.model, "norm_clipped_sparse_grad_update")
        evaluation = self._new_model(init_params=False)
        self.forward_model_build_fun(evaluation)
        self.forward_net = evaluation.net

    def _new_model(self, init_params: bool) -> Seq2SeqModelHelper:
        model = Seq2SeqModelHelper(init_params=init_params)
        rate = float(self.model_params["optimizer_params"]["learning_rate"])
        self.learning_rate = model.AddParam("learning_rate", init_value=rate, trainable=False)
        self.global_step = model.AddParam("global_step", init_value=0, trainable=False)
        self.start_time = model.AddParam("start_time", init_value=time.time(), trainable=False)
        self.encoder_embeddings = self._embeddings(model, "encoder", self.source_vocab_size)
        self.decoder_embeddings = self._embeddings(model, "decoder", self.target_vocab_size)
        return model

    def _embeddings(self, model: Seq2SeqModelHelper, part: str, vocab_size: int) -> core.BlobReference:
        shape = [vocab_size, self.model_params[f"{part}_embedding_size"]]
        unit_variance = {"min": -math.sqrt(3), "max": math.sqrt(3)}
        return model.AddParam(f"{part}_embeddings", init=("UniformFill", {"shape": shape, **unit_variance}))

    def model_build_fun(self, model: Any, forward_only: bool = False, loss_scale: float | None = None) -> list[Any]:
        """Adds the forward pass, and gives the loss for each sentence, times `loss_scale`."""
        params, net = self.model_params, model.net
        blobs = {name: net.AddExternalInput(core.ScopedBlobReference(name)) for name in Batch._fields}
        encoded = seq2seq_util.build_embedding_encoder(
            model,
            self.encoder_params,
            len(params["decoder_layer_configs"]),
            blobs["encoder_inputs"],
            blobs["encoder_lengths"],
            self.source_vocab_size,
            self.encoder_embeddings,
            params["encoder_embedding_size"],
            use_attention=params["attention"] != "none",
            forward_only=forward_only,
        )
        outputs, size = seq2seq_util.build_embedding_decoder(
            model,
            params["decoder_layer_configs"],
            blobs["decoder_inputs"],
            blobs["decoder_lengths"],
            blobs["encoder_lengths"],
            *encoded,
            self.target_vocab_size,
            self.decoder_embeddings,
            params["decoder_embedding_size"],
            params["attention"],
            forward_only,
        )
        softmax_size = params["decoder_softmax_size"]
        logits = seq2seq_util.output_projection(model, outputs, size, self.target_vocab_size, softmax_size)
        targets = net.FlattenToVec(blobs["targets"], "flat_targets")
        weights = net.FlattenToVec(blobs["target_weights"], "flat_target_weights")
        _, mean = net.SoftmaxWithLoss([logits, targets, weights], ["output_probs", "loss_per_word"])
        words = net.StopGradient(net.SumElements(weights, "num_words"), "num_words")
        total = net.Mul([mean, words], "total_loss_scalar")
        scale = (1.0 if loss_scale is None else loss_scale) / self.batch_size
        return [net.Scale(total, "total_loss_scalar_weighted", scale=scale)]

    def forward_model_build_fun(self, model: Any, loss_scale: float | None = None) -> list[Any]:
        return self.model_build_fun(model, forward_only=True, loss_scale=loss_scale)

    def _clipped_step(self, model: Any, gradients: Sequence[Any], scope: str) -> tuple[Any, Any]:
        """The weights of a parameter and of its gradient in a step of SGD that limits the gradients' joint norm."""
        net, constant = model.net, model.param_init_net.ConstantFill
        with core.NameScope(scope):
            one = constant([], "one", shape=[1], value=1.0)
            limit = constant([], "limit", shape=[], value=float(self.model_params["max_gradient_norm"]))
            squares = [net.SumSqrElements(gradient, f"squares_{i}") for i, gradient in enumerate(gradients)]
            norm = net.Sqrt(net.Sum(squares, "squares"), "global_norm")
            shrinkage = net.Div([limit, net.Max([norm, limit], "divisor")], "shrinkage")
            return one, net.Negative(net.Mul([self.learning_rate, shrinkage], "rate"), "step")

    def _gradients(self, model: Any, sparse: bool) -> dict[Any, Any]:
        trained = {param: model.param_to_grad[param] for param in model.GetParams() if param in model.param_to_grad}
        return {param: grad for param, grad in trained.items() if isinstance(grad, core.GradientSlice) == sparse}

    def norm_clipped_grad_update(self, model: Any, scope: str) -> None:
        """Adds the updates of all parameters but the embeddings."""
        gradients = self._gradients(model, sparse=False)
        one, step = self._clipped_step(model, list(gradients.values()), scope)
        for param, gradient in gradients.items():
            model.net.WeightedSum([param, one, gradient, step], param)

    def norm_clipped_sparse_grad_update(self, model: Any, scope: str) -> None:
        """Adds the updates of the embeddings, whose gradients are clipped apart from the others."""
        gradients = self._gradients(model, sparse=True)
        one, step = self._clipped_step(model, [rows.values for rows in gradients.values()], scope)
        for param, rows in gradients.items():
            model.net.ScatterWeightedSum([param, one, rows.indices, rows.values, step], param)

    def total_loss_scalar(self) -> Any:
        """The last batch's cross entropy, summed over its words."""
        return workspace.FetchBlob("total_loss_scalar")

    def get_current_step(self) -> int:
        return int(workspace.FetchBlob(self.global_step)[0])

    def inc_current_step(self) -> None:
        workspace.FeedBlob(self.global_step, np.array([self.get_current_step() + 1], np.int64))

    def step(self, batch: Sequence[_Pair], forward_only: bool) -> Any:
        """Gives the loss of a batch, and trains on it unless `forward_only` is set."""
        for name, value in prepare_batch(batch)._asdict().items():
            workspace.FeedBlob(name, value, self._device)
        if forward_only:
            workspace.RunNet(self.forward_net)
        else:
            workspace.RunNet(self.model.net)
            self.inc_current_step()
        return self.total_loss_scalar()

    def save(self, checkpoint_path_prefix: str, current_step: int) -> str:
        """Writes the parameters to a minidb and gives its path, which the file "checkpoint" beside it also notes."""
        path = f"{checkpoint_path_prefix}-{current_step}"
        params = self.model.GetAllParams()
        workspace.RunOperatorOnce(
            core.CreateOperator("Save", params, [], db=path, db_type="minidb", absolute_path=True)
        )
        index = "".join(f'{key}: "{path}"\n' for key in ("model_checkpoint_path", "all_model_checkpoint_paths"))
        Path(path).with_name("checkpoint").write_text(index, encoding="utf-8")
        logger.info("Saved %s", path)
        return path


def run_seq2seq_model(args: argparse.Namespace, model_params: Mapping[str, Any] | None = None) -> None:
    """Trains as the command line in `args` says. `model_params` replaces its description of the model."""
    params = model_params or _training_params(args)
    source_vocab = seq2seq_util.gen_vocab(args.source_corpus, args.unk_threshold)
    target_vocab = seq2seq_util.gen_vocab(args.target_corpus, args.unk_threshold)
    batching = source_vocab, target_vocab, params["batch_size"], args.max_length
    training = gen_batches(args.source_corpus, args.target_corpus, *batching)
    evaluation = gen_batches(args.source_corpus_eval, args.target_corpus_eval, *batching)
    if not training:
        raise ValueError(f"no pair in {args.source_corpus} and {args.target_corpus} is of a length to train on")

    model = Seq2SeqModelCaffe2(params, len(source_vocab), len(target_vocab), args.num_gpus)
    model.initialize_from_scratch()
    for epoch in range(args.epochs):
        logger.info("Epoch %d", epoch)
        logger.info("\ttraining loss %s", sum(float(model.step(batch, forward_only=False)) for batch in training))
        logger.info("\teval loss %s", sum(float(model.step(batch, forward_only=True)) for batch in evaluation))
        if args.checkpoint is not None:
            model.save(args.checkpoint, epoch)


def _training_params(args: argparse.Namespace) -> dict[str, Any]:
    return _options.model_params(args) | {
        "batch_size": args.batch_size,
        "optimizer_params": {"learning_rate": args.learning_rate},
        "max_gradient_norm": args.max_gradient_norm,
    }


def main() -> None:
    parser = _options.model_parser("Trains a translation model.")
    for side in "source", "target":
        parser.add_argument(f"--{side}-corpus-eval", required=True, help=f"the {side} text to evaluate each epoch on")
    parser.add_argument("--max-length", type=int, help="leave out sentences with more words")
    parser.add_argument("--batch-size", type=int, default=32, help="sentences in a step")
    parser.add_argument("--epochs", type=int, default=10, help="passes over the corpus")
    parser.add_argument("--learning-rate", type=float, default=0.5, help="the rate of SGD")
    parser.add_argument("--max-gradient-norm", type=float, default=1.0, help="scale larger gradients down to this")
    parser.add_argument(
        "--num-gpus", type=int, default=0, help="0 for the CPU; any other number trains on the first GPU"
    )
    parser.add_argument("--checkpoint", help="save each epoch's parameters to CHECKPOINT-EPOCH")
    args = parser.parse_args()
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    # A fixed order of batches makes runs comparable.
    random.seed(0)
    run_seq2seq_model(args, model_params=_training_params(args))


if __name__ == "__main__":
    main()
