"""Translates the lines of standard input with a checkpoint of `train`. Run it with `-m`."""

import abc
import argparse
import sys
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from caffe2.python import core, workspace
from caffe2.python.models.seq2seq import _options, seq2seq_util
from caffe2.python.models.seq2seq._decoder import as_rows, lstm_stack
from caffe2.python.models.seq2seq._encoder import scoped
from caffe2.python.models.seq2seq._vocabulary import EOS_ID, GO_ID, PAD_ID, UNK_ID
from caffe2.python.models.seq2seq.beam_search import BeamSearchForwardOnly
from caffe2.python.models.seq2seq.seq2seq_model_helper import Seq2SeqModelHelper


class Seq2SeqModelCaffe2EnsembleDecoderBase(abc.ABC):
    """Loads each of `models` into the parameters that `model` has in the name scope of `decoder_scope_names`."""

    model: Any
    models: Sequence[Mapping[str, Any]]
    decoder_scope_names: Sequence[str]

    @abc.abstractmethod
    def get_model_file(self, model: Mapping[str, Any]) -> str: ...

    @abc.abstractmethod
    def get_db_type(self) -> str: ...

    def build_word_rewards(self, vocab_size: int, word_reward: float, unk_reward: float) -> NDArray[np.float32]:
        """What each token adds to a score. <UNK> gets both rewards, and the other special tokens get none."""
        rewards = np.full(vocab_size, word_reward, np.float32)
        rewards[[PAD_ID, GO_ID, EOS_ID]] = 0
        rewards[UNK_ID] += unk_reward
        return rewards

    def load_models(self) -> None:
        for member, scope in zip(self.models, self.decoder_scope_names, strict=True):
            path = str(self.get_model_file(member))
            params = self.model.GetParams(scope)
            stored_names = [str(param).removeprefix(f"{scope}/") for param in params]
            source: dict[str, Any] = {"db": path, "db_type": self.get_db_type(), "absolute_path": True}
            workspace.RunOperatorOnce(core.CreateOperator("Load", [], params, source_blob_names=stored_names, **source))
            for param, name in zip(params, stored_names, strict=True):
                found = list(workspace.FetchBlob(param).shape)
                info = self.model.get_param_info(param)
                if info is not None and found != list(info.shape):
                    raise ValueError(
                        f'"{name}" in {path} has the shape {found}, but this model needs {list(info.shape)}\n'
                        "help: translate with the corpora, threshold and sizes that it was trained with"
                    )


class _Member(NamedTuple):
    """What one model of the ensemble adds to a step of the search."""

    log_probs: Any
    attention: Any
    states: list[Any]


class Seq2SeqModelCaffe2EnsembleDecoder(Seq2SeqModelCaffe2EnsembleDecoderBase):
    """Searches with the mean log-probabilities of one or more models. Call `load_models`, and then `decode`.

    `translate_params` has "decoding_params" (`beam_size`, `word_reward`, `unk_reward`) and a list "ensemble_models"
    (`source_vocab`, `target_vocab`, `model_params`, `model_file`).
    """

    def __init__(self, translate_params: Mapping[str, Any]) -> None:
        decoding = translate_params["decoding_params"]
        self.models = translate_params["ensemble_models"]
        self.beam_size = decoding["beam_size"]
        self.source_vocab_size = self._vocab_size("source_vocab")
        self.target_vocab_size = self._vocab_size("target_vocab")
        if not 0 < self.beam_size <= self.target_vocab_size:
            raise ValueError(f"the beam must hold 1 to {self.target_vocab_size} hypotheses, not {self.beam_size}")
        self.decoder_scope_names = [f"model{number}" for number in range(len(self.models))]
        self.model = Seq2SeqModelHelper()
        inputs = ["encoder_inputs", "encoder_lengths", "max_output_seq_len"]
        self.encoder_inputs, self.encoder_lengths, self.max_output_seq_len = self.model.net.AddExternalInputs(*inputs)

        search = BeamSearchForwardOnly(self.beam_size, self.model, EOS_ID)
        members = []
        for member, scope in zip(self.models, self.decoder_scope_names, strict=True):
            with core.NameScope(scope):
                members.append(self._add_member(search, member["model_params"]))
        step = search.get_step_model().net
        attentions = [member.attention for member in members if member.attention is not None]
        if not attentions:
            tiled = self.model.net.Tile(self.encoder_inputs, "encoder_inputs_tiled", tiles=self.beam_size, axis=1)
            attentions = [self.model.net.ConstantFill(tiled, "no_attention", value=0.0, dtype=core.DataType.FLOAT)]
        rewards = self.build_word_rewards(self.target_vocab_size, decoding["word_reward"], decoding["unk_reward"])
        (
            self.output_token_beam_list,
            self.output_prev_index_beam_list,
            self.output_score_beam_list,
            self.output_attention_weights_beam_list,
        ) = search.apply(
            self.encoder_inputs,
            self.max_output_seq_len,
            step.Mean([member.log_probs for member in members], "mean_log_probs"),
            step.Mean(attentions, "mean_attention"),
            [state for member in members for state in member.states],
            data_dependencies=[],
            word_rewards=self.model.param_init_net.Const(rewards, "word_rewards"),
        )
        workspace.RunNetOnce(self.model.param_init_net)
        workspace.CreateNet(self.model.net, input_blobs=inputs)

    def get_model_file(self, model: Mapping[str, Any]) -> str:
        return str(model["model_file"])

    def get_db_type(self) -> str:
        return "minidb"

    def scope(self, scope_name: str | None, blob_name: str) -> str:
        return scoped(scope_name, blob_name)

    def _vocab_size(self, key: str) -> int:
        if not self.models or any(member[key] != self.models[0][key] for member in self.models):
            raise ValueError(f"an ensemble needs one or more models, all with the same {key}")
        return len(self.models[0][key])

    def _for_each_hypothesis(self, blob: Any) -> Any:
        return None if blob is None else self.model.net.Tile(blob, blob + "_tiled", tiles=self.beam_size, axis=1)

    def _add_member(self, search: BeamSearchForwardOnly, params: Mapping[str, Any]) -> _Member:
        """Adds a model's encoder before the search, and its decoder to the search's step."""
        model, step = self.model, search.get_step_model()
        configs = params["decoder_layer_configs"]
        sizes = [config["num_units"] for config in configs]
        source_size, target_size = params["encoder_embedding_size"], params["decoder_embedding_size"]
        use_attention = params["attention"] != "none"
        source_words = seq2seq_util.build_embeddings(
            model, self.source_vocab_size, source_size, "encoder_embeddings", False
        )
        target_words = seq2seq_util.build_embeddings(
            model, self.target_vocab_size, target_size, "decoder_embeddings", False
        )
        encoded, _, hiddens, cells, encoder_sizes = seq2seq_util.build_embedding_encoder(
            model,
            params["encoder_type"],
            len(configs),
            self.encoder_inputs,
            self.encoder_lengths,
            self.source_vocab_size,
            source_words,
            source_size,
            use_attention,
            forward_only=True,
        )
        hiddens = [self._for_each_hypothesis(state) for state in hiddens]
        cells = [self._for_each_hypothesis(state) for state in cells]
        firsts = seq2seq_util.build_initial_rnn_decoder_states(
            model, encoder_sizes, sizes, hiddens, cells, use_attention
        )
        decoder = seq2seq_util.LSTMWithAttentionDecoder(
            encoder_outputs=self._for_each_hypothesis(encoded) if use_attention else None,
            encoder_output_dim=encoder_sizes[-1],
            encoder_lengths=None,
            vocab_size=self.target_vocab_size,
            attention_type=params["attention"],
            embedding_size=target_size,
            decoder_num_units=sizes[-1],
            decoder_cells=lstm_stack(configs, target_size, forward_only=True),
        )

        olds = step.net.AddScopedExternalInputs(*(f"{name}_prev" for name in decoder.get_state_names()))
        embedded = step.net.Gather([target_words, search.get_previous_tokens()], "embedded_previous_tokens")
        output, news = decoder.apply(step, embedded, None, olds, search.get_timestep())
        size = decoder.get_output_dim()
        rows = as_rows(step, output, size)
        logits = seq2seq_util.output_projection(
            step, rows, size, self.target_vocab_size, params["decoder_softmax_size"]
        )
        states = [
            search.StateConfig(first, search.LinkConfig(old, 0, 1), search.LinkConfig(new, 1, 1))
            for first, old, new in zip(firsts, olds, news, strict=True)
        ]
        log_probs = step.net.Log(step.net.Softmax(logits, "output_probs"), "output_log_probs")
        return _Member(log_probs, decoder.get_attention_weights() if use_attention else None, states)

    def decode(
        self, numberized_input: Sequence[int], max_output_seq_len: int
    ) -> tuple[list[int], list[list[float]], float]:
        """The best translation that ends with <EOS> or has the greatest length.

        Gives its tokens, the attention of each to the source's words, and its cost, which is its score negated.
        """
        if len(numberized_input) == 0:
            return [], [], 0.0
        workspace.FeedBlob(self.encoder_inputs, np.array(numberized_input, np.int32)[::-1, None])
        workspace.FeedBlob(self.encoder_lengths, np.array([len(numberized_input)], np.int32))
        workspace.FeedBlob(self.max_output_seq_len, np.array([max_output_seq_len], np.int64))
        workspace.RunNet(self.model.net)
        tokens = workspace.FetchBlob(self.output_token_beam_list)[..., 0]
        parents = workspace.FetchBlob(self.output_prev_index_beam_list)[..., 0]
        scores = workspace.FetchBlob(self.output_score_beam_list)[..., 0]
        attention = workspace.FetchBlob(self.output_attention_weights_beam_list)

        is_complete = tokens == EOS_ID
        is_complete[-1] = True
        length, hypothesis = np.unravel_index(np.argmax(np.where(is_complete, scores, -np.inf)), scores.shape)
        cost = -float(scores[length, hypothesis])
        path = []
        for position in range(length, 0, -1):
            path.append((position, hypothesis))
            hypothesis = parents[position, hypothesis]
        path.reverse()
        return [int(tokens[place]) for place in path], [attention[place][::-1].tolist() for place in path], cost


def run_seq2seq_beam_decoder(
    args: argparse.Namespace, model_params: Mapping[str, Any], decoding_params: Mapping[str, Any]
) -> None:
    """Prints a translation for each line of standard input."""
    source_vocab = seq2seq_util.gen_vocab(args.source_corpus, args.unk_threshold)
    target_vocab = seq2seq_util.gen_vocab(args.target_corpus, args.unk_threshold)
    target_words = list(target_vocab)
    member = {
        "source_vocab": source_vocab,
        "target_vocab": target_vocab,
        "model_params": model_params,
        "model_file": args.checkpoint,
    }
    decoder = Seq2SeqModelCaffe2EnsembleDecoder({"ensemble_models": [member], "decoding_params": decoding_params})
    decoder.load_models()
    for line in sys.stdin:
        source = seq2seq_util.get_numberized_sentence(line.removeprefix("\ufeff"), source_vocab)
        tokens, _, _ = decoder.decode(source, max_output_seq_len=2 * len(source) + 5)
        print(*(target_words[token] for token in tokens), flush=True)


def main() -> None:
    parser = _options.model_parser("Translates standard input. Describe the model as it was trained.")
    parser.add_argument("--checkpoint", required=True, help="a file that training saved")
    parser.add_argument("--beam-size", type=int, default=6, help="hypotheses kept at each step")
    parser.add_argument("--word-reward", type=float, default=0.0, help="added to the score for each word")
    parser.add_argument("--unk-reward", type=float, default=0.0, help="added besides for each <UNK>")
    args = parser.parse_args()
    decoding_params = {"beam_size": args.beam_size, "word_reward": args.word_reward, "unk_reward": args.unk_reward}
    run_seq2seq_beam_decoder(args, model_params=_options.model_params(args), decoding_params=decoding_params)


if __name__ == "__main__":
    main()
