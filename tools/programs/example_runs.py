"""Caffe2's own examples and benchmarks, run as scripts from a copy of its package, and the seq2seq commands."""

from __future__ import annotations

import os
import random
import subprocess
import sys
from functools import partial
from pathlib import Path

from _scripts import figures, run_script, write_records

CHECKOUT = "caffe2"


def run(script: str, flags: str, blob: str | None, checkout: Path) -> str:
    """Runs a script unchanged, and reports the root mean square of one of its blobs."""
    from caffe2.python import workspace

    run_script(checkout / f"{script}.py", flags.split())
    return figures(blob, (workspace.FetchBlob(blob) ** 2).mean() ** 0.5) if blob else ""


def char_rnn(extra_flags: str, checkout: Path) -> str:
    from caffe2.python import workspace

    Path("text").write_text("the quick brown fox jumps over the lazy dog\n" * 20)
    flags = "--train_data=text --seq_length=5 --batch_size=2 --hidden_size=8 --iters_to_report=10"
    # The script trains for ever, and numbers the characters in the order of a set.
    edits = {"while True:": "for _ in range(10):", r"list\(set\(": "sorted(set("}
    run_script(checkout / "python/examples/char_rnn.py", f"{flags} {extra_flags}".split(), edits)
    return figures("loss", workspace.FetchBlob("loss"))


def datum(label: int) -> bytes:
    """A record of Caffe's, with noise for an image."""
    pixels = random.Random(label).randbytes(3 * 256 * 256)
    # Fields 1 to 5: 3 channels, a height and a width of 256, the pixels and the label.
    return b"\x08\x03\x10\x80\x02\x18\x80\x02\x22\x80\x80\x0c" + pixels + bytes([0x28, label])


def trainer(script: str, flags: str, checkout: Path) -> str:
    write_records(Path("images"), [datum(label) for label in range(4)])
    common = (
        "--file_store_path=. --num_labels=5 --batch_size=2 --epoch_size=4 --test_epoch_size=2 --base_learning_rate=1e-4"
    )
    device = "cpu" if "--use_cpu" in flags else "gpu"
    loss = run(f"python/examples/{script}", f"{common} --num_epochs=1 {flags}", f"{device}_0/loss", checkout)
    assert Path("resnext_model_1.mdl").exists()
    return loss


def resumed_trainer(checkout: Path) -> str:
    from caffe2.python import workspace

    flags = "--train_data=images --num_layers=18 --image_size=32"
    trainer("imagenet_trainer", flags, checkout)
    workspace.ResetWorkspace()
    Path("images").rename("first_images")
    return trainer("imagenet_trainer", f"{flags} --num_epochs=2 --load_model_path=resnext_model_1.mdl", checkout)


def seq2seq(training_flags: str, checkout: Path) -> str:
    """Learns to translate four digits into letters, with the installed package's own modules."""
    generator = random.Random(0)
    sentences = [" ".join(generator.choices("1234", k=generator.randint(1, 3))) for _ in range(64)]
    Path("digits").write_text("\n".join(sentences))
    Path("letters").write_text("\n".join(sentences).translate(str.maketrans("1234", "abcd")))
    model = "--source-corpus=digits --target-corpus=letters --unk-threshold=0 --use-attention"
    for part in "encoder", "decoder":
        model += f" --{part}-cell-num-units=16 --{part}-embedding-size=8 --{part}-num-layers=1"

    def command(module: str, flags: str) -> list[str]:
        return [sys.executable, "-m", f"caffe2.python.models.seq2seq.{module}", *model.split(), *flags.split()]

    training = "--source-corpus-eval=digits --target-corpus-eval=letters --batch-size=8 --epochs=40 --checkpoint=model"
    subprocess.run(command("train", f"{training} {training_flags}"), check=True)
    printed = subprocess.check_output(command("translate", "--checkpoint=model-39"), input="1\n3 2\n4 1 2\n", text=True)
    return " ".join(printed.splitlines()[-3:])


def lstm_on_gpu(flags: str, checkout: Path) -> str:
    # The script names the fifth GPU.
    os.environ["DEMITASSE_PRETEND_GPUS"] = "5"
    return lstm_benchmark(f"{LSTM} --gpu {flags}", "softmax", checkout)


CPU = "--use_cpu --train_data=null"
GPUS = "--train_data=images --test_data=images --num_gpus=2"
LSTM = "--hidden_dim=8 --input_dim=4 --batch_size=2 --seq_length=5 --data_size=40 --iters_to_report=2"
EMBEDDING = "--embedding_size=8 --batch_size=2 --data_size=20 --seq_length=5 --iters_to_report=2"
CONVNET = "--batch_size=1 --iterations=1 --warmup_iterations=1"
lstm_benchmark = partial(run, "python/lstm_benchmark")
embedding_benchmark = partial(run, "python/embedding_generation_benchmark")
convnet_benchmarks = partial(run, "python/convnet_benchmarks")
CASES = {
    "char_rnn": partial(char_rnn, ""),
    "char_rnn_gpu": partial(char_rnn, "--gpu"),
    "lmdb_create_example": partial(run, "python/examples/lmdb_create_example", "--output_file=db", "data"),
    "resnet50_trainer": partial(trainer, "resnet50_trainer", f"{CPU} --image_size=96"),
    "imagenet_trainer": partial(trainer, "imagenet_trainer", f"{CPU} --num_layers=18 --image_size=64"),
    "imagenet_shufflenet": partial(trainer, "imagenet_trainer", f"{CPU} --model=shufflenet"),
    "imagenet_gpus": partial(
        trainer,
        "imagenet_trainer",
        f"{GPUS} --num_layers=18 --image_size=64",
    ),
    "resnet50_float16": partial(trainer, "resnet50_trainer", f"{GPUS} --image_size=64 --dtype=float16"),
    "imagenet_float16": partial(
        trainer, "imagenet_trainer", f"{GPUS} --num_layers=18 --image_size=64 --dtype=float16 --float16_compute"
    ),
    "imagenet_resumed": resumed_trainer,
    "seq2seq": partial(seq2seq, ""),
    "seq2seq_gpus": partial(seq2seq, "--num-gpus=2"),
    "lstm": partial(lstm_benchmark, LSTM, "softmax"),
    "lstm_gpu": partial(lstm_on_gpu, ""),
    "lstm_cudnn": partial(lstm_on_gpu, "--implementation=cudnn"),
    "lstm_layers": partial(lstm_benchmark, f"{LSTM} --num_layers=2 --memory_optimization --rnn_executor", "softmax"),
    "lstm_forward": partial(lstm_benchmark, f"{LSTM} --forward_only", "softmax"),
    "lstm_static": partial(lstm_benchmark, f"{LSTM} --implementation=static_dag --fixed_shape", "softmax"),
    "embedding_sinusoid": partial(embedding_benchmark, EMBEDDING, "output"),
    "embedding_table": partial(embedding_benchmark, f"{EMBEDDING} --implementation=table", "output"),
    "convnet": partial(convnet_benchmarks, f"{CONVNET} --cpu --model=Inception --forward_only --dump_model", None),
    "convnet_layers": partial(convnet_benchmarks, f"{CONVNET} --cpu --model=MLP --layer_wise_benchmark", None),
    "benchmark_generator": partial(run, "python/benchmark_generator", "relu --blob=data=2,3 --iters=2 --chain", None),
    "mul_gradient": partial(run, "python/operator_test/mul_gradient_benchmark", "-m 4 -n 3 -i 2", None),
    "sparse_lengths_sum": partial(
        run,
        "python/operator_test/sparse_lengths_sum_benchmark",
        "-e 100 --embedding-dim=8 --average-len=4 --batch-size=2 -i 2",
        None,
    ),
    "net_construct": partial(run, "experiments/python/net_construct_bench", "--num_gpus=2", None),
}
