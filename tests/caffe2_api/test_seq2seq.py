import io
import itertools
import sys

import numpy as np
import pytest

from caffe2.python import core, workspace
from caffe2.python.model_helper import ModelHelper
from caffe2.python.models.seq2seq import seq2seq_util, train, translate
from caffe2.python.models.seq2seq.beam_search import BeamSearchForwardOnly
from caffe2.python.models.seq2seq.seq2seq_util import EOS_ID, GO_ID

WORDS = 9


def saved_model(folder, attention="regular", encoder=(4,), decoder=(5,), bidirectional=False):
    params = {
        "attention": attention,
        "encoder_type": {
            "encoder_layer_configs": [{"num_units": units} for units in encoder],
            "use_bidirectional_encoder": bidirectional,
        },
        "decoder_layer_configs": [{"num_units": units} for units in decoder],
        "encoder_embedding_size": 3,
        "decoder_embedding_size": 2,
        "decoder_softmax_size": 6 if bidirectional else None,
        "batch_size": 1,
        "optimizer_params": {"learning_rate": 0.5},
        "max_gradient_norm": 0.01,
    }
    model = train.Seq2SeqModelCaffe2(params, WORDS, WORDS, num_gpus=0)
    model.initialize_from_scratch()
    return model, model.save(str(folder / "model"), 0)


def decoder_of(model, path, words=WORDS):
    vocab = {str(word): word for word in range(words)}
    member = {"source_vocab": vocab, "target_vocab": vocab, "model_params": model.model_params, "model_file": path}
    decoding = {"beam_size": 3, "word_reward": 0, "unk_reward": 0}
    decoder = translate.Seq2SeqModelCaffe2EnsembleDecoder(
        {"ensemble_models": [member] * 2, "decoding_params": decoding}
    )
    decoder.load_models()
    return decoder


@pytest.mark.parametrize(
    "shape",
    [
        ("regular", (4, 6), (5, 5), True),
        ("recurrent", (4,), (4, 3), False),
        ("none", (4, 3, 5), (5,), True),
    ],
)
def test_a_translation_costs_what_training_says(tmp_path, shape):
    model, path = saved_model(tmp_path, *shape)
    source = [4, 8, 5]
    tokens, attention, cost = decoder_of(model, path).decode(source, 4)

    batch = train.prepare_batch([(source, tokens[:-1])])
    batch.targets[-1] = tokens[-1]
    batch.target_weights[:] = 1
    for name, value in batch._asdict().items():
        workspace.FeedBlob(name, value)
    workspace.RunNet(model.forward_net)
    assert cost == pytest.approx(float(model.total_loss_scalar()), rel=1e-4)
    np.testing.assert_allclose(np.sum(attention, axis=1), shape[0] != "none", rtol=1e-5)


def test_a_step_is_as_long_as_the_clipped_gradient(tmp_path):
    model, _ = saved_model(tmp_path)
    dense = [param for param in model.model.params if "embeddings" not in str(param)]
    before = [workspace.FetchBlob(param) for param in dense]
    model.step([([4, 5], [6])], forward_only=False)
    moves = np.concatenate(
        [(workspace.FetchBlob(param) - old).ravel() for param, old in zip(dense, before, strict=True)]
    )
    assert np.linalg.norm(moves) == pytest.approx(0.5 * 0.01, rel=1e-3)
    assert model.get_current_step() == 1


def test_a_checkpoint_with_other_words_is_refused(tmp_path):
    with pytest.raises(ValueError, match=r"encoder_embeddings.*\[9, 3\].*\[8, 3\]"):
        decoder_of(*saved_model(tmp_path), words=8)


def test_the_search_keeps_what_a_plain_loop_keeps():
    beam, steps, penalty = 3, 5, -0.75
    table = -np.random.default_rng(0).random([5, 5], np.float32)
    table[GO_ID, EOS_ID] = 0
    blobs = {"table": table, "inputs": np.zeros(5, np.int32), "length": np.array([steps])}
    for name, value in blobs.items():
        workspace.FeedBlob(name, value)
    table_blob, inputs, length = map(core.BlobReference, blobs)
    model = ModelHelper()
    search = BeamSearchForwardOnly(beam, model, EOS_ID, post_eos_penalty=penalty)
    log_probs = search.get_step_model().net.Gather([table_blob, search.get_previous_tokens()], "log_probs")
    outputs = search.apply(inputs, length, log_probs, log_probs, [], [table_blob])
    workspace.RunNetOnce(model.param_init_net)
    workspace.RunNetOnce(model.net)
    tokens, parents, scores = (workspace.FetchBlob(blob)[..., 0] for blob in outputs[:3])

    kept = [(0.0, GO_ID, 0)]
    for step in range(1, steps + 1):
        candidates = [
            (score + table[last, word] + (penalty if last == EOS_ID else 0), word, parent)
            for (parent, (score, last, _)), word in itertools.product(enumerate(kept), range(5))
        ]
        kept = sorted(candidates, reverse=True)[:beam]
        np.testing.assert_allclose(np.transpose([scores[step], tokens[step], parents[step]]), kept, rtol=1e-5)


def test_batches_are_sorted_filtered_and_filled(tmp_path):
    source, target = tmp_path / "source", tmp_path / "target"
    source.write_bytes("\ufeffa b\r\na\r\n\r\nb a a a\r\nc a\r\n".encode())
    target.write_text("a\nb\na\na\na b\n")
    vocab = seq2seq_util.gen_vocab(source, 1)
    assert list(vocab)[4:] == ["a", "b"]
    batches = train.gen_batches(source, target, vocab, vocab, 2, max_length=3)
    assert sorted(batches) == [[([3, 4], [4, 5])] * 2, [([4], [5]), ([4, 5], [4])]]
    target.write_text("a\n")
    with pytest.raises(ValueError, match="has 5 lines"):
        train.gen_batches(source, target, vocab, vocab, 2, None)


def test_the_commands_learn_a_corpus(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "en").write_text("one\ntwo cats\n")
    (tmp_path / "de").write_text("eins\nzwei Katzen\n")
    sizes = [
        f"--{part}-{size}"
        for part in ("encoder", "decoder")
        for size in ("cell-num-units=16", "embedding-size=8", "num-layers=1")
    ]
    model = ["seq2seq", "--source-corpus=en", "--target-corpus=de", "--unk-threshold=0", "--use-attention", *sizes]
    training = ["--source-corpus-eval=en", "--target-corpus-eval=de", "--batch-size=2", "--epochs=80"]
    monkeypatch.setattr(sys, "argv", [*model, *training, "--checkpoint=model"])
    train.main()
    monkeypatch.setattr(sys, "argv", [*model, "--checkpoint=model-79"])
    monkeypatch.setattr(sys, "stdin", io.StringIO("two cats\n\none\n"))
    translate.main()
    assert capsys.readouterr().out == "zwei Katzen <EOS>\n\neins <EOS>\n"
