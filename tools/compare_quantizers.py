"""Quantises pretrained models with Demitasse and with ONNX Runtime, and measures both on inputs that neither saw.

    python tools/compare_quantizers.py [resnet18 resnet50 minilm] --photos a.jpg b.jpg ... [--text book.txt]

The first half of the photos and of the sentences calibrates, and the second half is measured. A distance is the norm of
the difference from the float outputs over their norm. ONNX Runtime runs every file as it is written, with no fusions,
since its integer kernels saturate on some processors. It fails if one of ONNX Runtime's files is closer than ours.
It needs onnxruntime, torchvision, safetensors, tokenizers and huggingface_hub.
"""

import argparse
import re
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import onnx
import onnx.version_converter
import onnxruntime
from huggingface_hub import hf_hub_download
from onnxruntime import quantization

import demitasse

Feeds = list[dict[str, Any]]
MINILM = "Xenova/all-MiniLM-L6-v2"
SENTENCES = 128


def resnet(name: str, path: Path, photos: list[Path]) -> Feeds:
    import torch
    import torchvision
    from PIL import Image
    from safetensors.torch import load_file

    module = getattr(torchvision.models, name)().eval()
    module.load_state_dict(load_file(hf_hub_download(f"timm/{name}.a1_in1k", "model.safetensors")))
    prepare = torchvision.models.ResNet18_Weights.DEFAULT.transforms()
    images = [prepare(Image.open(photo).convert("RGB"))[None] for photo in photos]
    torch.onnx.export(module, (images[0],), path, input_names=["x"], external_data=False, verbose=False)
    return [{"x": image.numpy()} for image in images]


def minilm(path: Path, text: str) -> Feeds:
    from tokenizers import Tokenizer

    # Scales for each channel need the operator set 13.
    onnx.save(onnx.version_converter.convert_version(onnx.load(hf_hub_download(MINILM, "onnx/model.onnx")), 13), path)
    tokenizer = Tokenizer.from_file(hf_hub_download(MINILM, "tokenizer.json"))
    tokenizer.no_padding()
    sentences = list(dict.fromkeys(re.findall(r"[A-Z][a-z][a-z ,]{40,200}\.", " ".join(text.split()))))
    spread = sentences[:: max(1, len(sentences) // SENTENCES)][:SENTENCES]
    tokens = [np.array([tokenizer.encode(sentence).ids]) for sentence in spread]
    return [{"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": 0 * ids} for ids in tokens]


class Reader(quantization.CalibrationDataReader):  # type: ignore[misc]
    def __init__(self, examples: Feeds) -> None:
        self.remaining = iter(examples)

    def get_next(self) -> dict[str, Any] | None:
        return next(self.remaining, None)


def write_theirs(source: Path, target: Path, examples: Feeds, is_transformer: bool) -> Iterator[str]:
    """Writes `target` in each of ONNX Runtime's usual ways, and yields the name of each."""

    def model() -> onnx.ModelProto:
        loaded = onnx.load(source)
        del loaded.graph.value_info[:]
        return loaded

    options: dict[str, Any] = {"activation_type": quantization.QuantType.QUInt8}
    if is_transformer:
        options["op_types_to_quantize"] = ["MatMul", "Gather"]
        options["extra_options"] = {"MatMulConstBOnly": True, "OpTypesToExcludeOutputQuantization": ["MatMul"]}
    for per_channel in (False, True):
        scales = "by channel" if per_channel else "by tensor"
        quantization.quantize_static(model(), target, Reader(examples), per_channel=per_channel, **options)
        yield f"static, {scales}"
        if is_transformer:
            # Unsigned weights, with which its products do not saturate.
            unsigned = quantization.QuantType.QUInt8
            quantization.quantize_dynamic(model(), target, per_channel=per_channel, weight_type=unsigned)
            yield f"dynamic, {scales}"


def outputs(path: Path, feeds: Feeds) -> Any:
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(path, options)
    return np.concatenate([session.run(None, each)[0].ravel() for each in feeds])


def compare(name: str, folder: Path, photos: list[Path], text: str) -> bool:
    """Prints the distances, and returns whether ours is the smallest."""
    source, target = folder / "float.onnx", folder / "narrow.onnx"
    feeds = minilm(source, text) if name == "minilm" else resnet(name, source, photos)
    examples, unseen = feeds[: len(feeds) // 2], feeds[len(feeds) // 2 :]
    wanted = outputs(source, unseen)
    print(f"{name}: {len(examples)} inputs calibrate, and {len(unseen)} are measured")

    def measure(label: str) -> float:
        distance = float(np.linalg.norm(outputs(target, unseen) - wanted) / np.linalg.norm(wanted))
        print(f"  {label:36}{distance:8.2%}{target.stat().st_size / 1e6:8.1f} MB", flush=True)
        return distance

    demitasse.quantize(demitasse.load(source), target, examples, rank_layers=False)
    ours = measure("Demitasse")
    theirs = [measure(f"ONNX Runtime, {way}") for way in write_theirs(source, target, examples, name == "minilm")]
    return ours <= min(theirs)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", default=["resnet18", "resnet50", "minilm"])
    parser.add_argument("--photos", nargs="+", type=Path, default=[], help="for the ResNets")
    parser.add_argument("--text", type=Path, help="English prose; by default Python's language reference")
    options = parser.parse_args()
    if len(options.photos) < 2 and options.names != ["minilm"]:
        parser.error("the ResNets need at least two photos")
    text = options.text.read_text() if options.text else " ".join(topics.values())
    with tempfile.TemporaryDirectory() as folder:
        results = [compare(name, Path(folder), options.photos, text) for name in options.names]
    return int(not all(results))


if __name__ == "__main__":
    sys.exit(main())
