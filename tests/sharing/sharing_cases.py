"""What each route does with each kind of memory. The tests check this, and `docs/sharing.md` shows it.

Run this file to write the table into that page.
"""

import warnings
from pathlib import Path

import numpy as np
import torch

import demitasse
from caffe2.python import workspace

PAGE = Path(__file__).parents[2] / "docs" / "sharing.md"
START, END = "<!-- The tables are written by tests/sharing/sharing_cases.py. -->", "<!-- End of the tables. -->"
WORDS = {"s": "shares", "c": "copies", "w": "copies, warns", "r": "**refused**"}


def numbers(dtype=np.float32):
    return np.arange(1, 13, dtype=dtype).reshape(3, 4)


def read_only():
    array = numbers()
    array.flags.writeable = False
    return array


def unaligned():
    array = np.zeros(49, np.uint8)[1:].view(np.float32)
    array[:] = numbers().ravel()
    return array


def odd_strides():
    records = np.zeros(3, [("value", np.float32), ("flag", np.uint8)])
    records["value"] = 1, 2, 3
    return records["value"]


def inference_tensor():
    with torch.inference_mode():
        return torch.ones(3)


def after_failed_resize():
    """Older versions of PyTorch leave a tensor like this by themselves."""
    tensor = torch.ones(1 << 20)
    tensor.untyped_storage().resize_(4)
    return tensor


def through_blob(value):
    workspace.FeedBlob("exchanged", value)
    return workspace.FetchTorch("exchanged")


ARRAY_ROUTES = {
    "`from_numpy`": demitasse.from_numpy,
    "`from_dlpack`, `from_numpy(copy=False)`": demitasse.from_dlpack,
    "`as_tensor`": demitasse.as_tensor,
    "`astensor`": demitasse.astensor,
    "`torch.from_dlpack` of `as_tensor`": lambda array: torch.from_dlpack(demitasse.as_tensor(array)),
    "`FeedBlob`": through_blob,
}
ARRAYS = {
    "contiguous": (numbers, "sssssc"),
    "no dimensions": (lambda: np.array(2.5), "sssssc"),
    "transposed or stepped": (lambda: numbers().T[::2], "wssssc"),
    "negative strides": (lambda: numbers()[::-1, ::-2], "wssrrc"),
    "overlapping strides": (lambda: np.lib.stride_tricks.as_strided(numbers(), (4, 3), (4, 4)), "wssssc"),
    "strides that are no multiple of the element": (odd_strides, "wrcrcc"),
    "unaligned": (unaligned, "wrcrcc"),
    "other byte order": (lambda: numbers().astype(np.dtype(np.float32).newbyteorder()), "wrcrcc"),
    "read-only": (read_only, "sssrcc"),
    "with masked values": (lambda: np.ma.masked_greater(numbers(), 5), "rrrrrr"),
    "complex": (lambda: numbers(np.complex64), "rrrrrr"),
}

TORCH_ROUTES = {
    "`from_dlpack`, `as_tensor`": demitasse.from_dlpack,
    "`asarray`": demitasse.asarray,
    "`FeedBlob`": through_blob,
    "`tensor`": demitasse.tensor,
}
TORCH_TENSORS = {
    "contiguous": (lambda: torch.tensor(numbers()), "sssc"),
    "no dimensions": (lambda: torch.tensor(2.5), "sssc"),
    "transposed or stepped": (lambda: torch.tensor(numbers()).T[1::2], "sssc"),
    "expanded": (lambda: torch.arange(3.0).expand(2, 3), "sssc"),
    "bfloat16": (lambda: torch.arange(3.0).bfloat16(), "srsc"),
    "requires grad": (lambda: torch.nn.Parameter(torch.ones(3)), "rssc"),
    "inference tensor": (inference_tensor, "sssc"),
    "neg bit": (lambda: torch.tensor([1 + 2j, 3 + 4j]).conj().imag, "rrrc"),
    "conj bit": (lambda: torch.tensor([1 + 2j]).conj(), "rrrr"),
    "sparse": (lambda: torch.eye(2).to_sparse(), "rrrr"),
    "larger than its storage, after a failed `resize_`": (after_failed_resize, "rrrr"),
}

TABLES = {"NumPy array": (ARRAY_ROUTES, ARRAYS), "torch tensor": (TORCH_ROUTES, TORCH_TENSORS)}


def address(value):
    return value.ctypes.data if isinstance(value, np.ndarray) else value.data_ptr()


def observe(route, source):
    """The letter for what the route does, having checked the values."""
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        try:
            result = route(source)
        except (TypeError, ValueError, RuntimeError, BufferError):
            return "r"
    assert result.tolist() == source.tolist()
    return "w" if warned else "s" if address(result) == address(source) else "c"


def page_with_tables():
    lines = []
    for title, (routes, sources) in TABLES.items():
        rows = [[title, *routes], ["---"] * (1 + len(routes))]
        rows += [[name, *map(WORDS.get, outcomes)] for name, (_, outcomes) in sources.items()]
        lines += ["", *(f"| {' | '.join(row)} |" for row in rows)]
    text = PAGE.read_text()
    return "\n".join([text[: text.index(START)] + START, *lines, "", text[text.index(END) :]])


if __name__ == "__main__":
    PAGE.write_text(page_with_tables())
