"""Imports published models from Hugging Face, and holds them against their source.

    python tools/compare_imports.py photo.jpg other.jpg

It needs timm, transformers, onnx and onnxruntime.
"""

import argparse
import sys
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnxruntime
import timm
import torch
import transformers
from huggingface_hub import hf_hub_download
from PIL import Image

import demitasse

TOLERANCE = 1e-4
SENTENCES = ["A small cup of strong coffee.", "Old models keep running, and give the same answers as before."]

Result = tuple[str, Any, Any, bool]


def classifiers(photos: list[Image.Image]) -> Iterator[Result]:
    for name in ("resnet18.a1_in1k", "resnet50.a1_in1k"):
        module = timm.create_model(name, pretrained=True).eval()
        prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(module))
        batch = torch.stack([prepare(photo) for photo in photos])
        yield f"timm/{name}", demitasse.from_torch(module, batch[:1])(batch), module(batch), True
    name = "google/vit-base-patch16-224"
    module = transformers.AutoModelForImageClassification.from_pretrained(name).eval()
    batch = transformers.AutoImageProcessor.from_pretrained(name)(photos, return_tensors="pt")["pixel_values"]
    yield name, demitasse.from_torch(module, batch[:1])(batch), module(batch).logits, True


def encoder() -> Result:
    name = "Xenova/all-MiniLM-L6-v2"
    path = hf_hub_download(name, "onnx/model.onnx")
    tokens = dict(transformers.AutoTokenizer.from_pretrained(name)(SENTENCES, padding=True, return_tensors="np"))
    (found,) = demitasse.load(path).run(tokens).values()
    return name, found, onnxruntime.InferenceSession(path).run(None, tokens)[0], False


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("photos", nargs="+")
    photos = [Image.open(path).convert("RGB") for path in parser.parse_args().photos]
    warnings.simplefilter("ignore", torch.jit.TracerWarning)
    verdicts = []
    with torch.no_grad():
        for name, *results, has_labels in [*classifiers(photos), encoder()]:
            found, wanted = map(np.asarray, results)
            error, labels = np.abs(found - wanted).max() / np.abs(wanted).max(), [found.argmax(1), wanted.argmax(1)]
            verdicts.append(error <= TOLERANCE and not (has_labels and any(labels[0] != labels[1])))
            print(f"{name:30} {error:.1e} of the largest value", f"top labels {labels[0]} and {labels[1]}" * has_labels)
    print(f"{sum(verdicts)}/{len(verdicts)} match their source")
    return not all(verdicts)


if __name__ == "__main__":
    sys.exit(main())
