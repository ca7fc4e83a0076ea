"""Writes Caffe 1 models with random weights, in the old format and the new."""

import re

import numpy as np


def varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def field(number, data):
    return varint(number << 3 | 2) + varint(len(data)) + data


def blob(array, is_old):
    if is_old:
        sizes = (1,) * (4 - array.ndim) + array.shape
        header = b"".join(varint(number << 3) + varint(size) for number, size in enumerate(sizes, 1))
    else:
        header = field(7, field(1, b"".join(map(varint, array.shape))))
    return header + field(5, array.astype("<f4").tobytes())


def caffemodel(weights, is_old=False):
    layers, name, blobs = (2, 4, 6) if is_old else (100, 1, 7)
    return b"".join(
        field(layers, field(name, layer.encode()) + b"".join(field(blobs, blob(array, is_old)) for array in arrays))
        for layer, arrays in weights.items()
    )


def old_name(kind):
    return {"ReLU": "RELU", "LRN": "LRN", "TanH": "TANH"}.get(kind) or re.sub("(?<=.)([A-Z])", r"_\1", kind).upper()


class Net:
    def __init__(self, *shape):
        self.shape, self.layers, self.weights, self.last = shape, [], {}, "data"
        self.rng = np.random.default_rng(0)

    def add(self, kind, settings="", bottoms=None, tops=None, weights=()):
        """Adds a layer on the last top. Each weight is an array, or a shape to fill."""
        name = f"layer{len(self.layers)}"
        bottoms, tops = bottoms or [self.last], tops or [name]
        blobs = [f'bottom: "{each}"' for each in bottoms] + [f'top: "{each}"' for each in tops]
        self.layers.append((name, kind, " ".join([*blobs, settings])))
        if weights:
            self.weights[name] = [self.random(each) if isinstance(each, tuple) else each for each in weights]
        self.last = tops[0]
        return self.last

    def random(self, shape):
        return self.rng.standard_normal(shape) / np.sqrt(np.prod(shape[1:]))

    def in_place(self, kind, settings="", weights=()):
        return self.add(kind, settings, tops=[self.last], weights=weights)

    def conv(self, inputs, outputs, kernel, more="", bottom=None, group=1, bias=True):
        settings = f"num_output: {outputs} kernel_size: {kernel} group: {group} bias_term: {str(bias).lower()} {more}"
        filler = 'weight_filler { type: "xavier" }'
        shapes = [(outputs, inputs // group, kernel, kernel), (outputs,)][: 1 + bias]
        return self.add(
            "Convolution", f"convolution_param {{ {settings} {filler} }}", bottom and [bottom], None, shapes
        )

    def pool(self, settings, bottom=None):
        return self.add("Pooling", f"pooling_param {{ {settings} }}", bottom and [bottom])

    def fc(self, inputs, outputs):
        return self.add(
            "InnerProduct", f"inner_product_param {{ num_output: {outputs} }}", weights=[(outputs, inputs), (outputs,)]
        )

    def batch_norm(self, channels):
        statistics = [(channels,), self.rng.uniform(1, 3, channels), np.array([2.5])]
        self.in_place("BatchNorm", "batch_norm_param { use_global_stats: true eps: 1e-3 }", statistics)
        return self.in_place("Scale", "scale_param { bias_term: true }", [(channels,), (channels,)])

    def write(self, folder, is_old=False):
        text = 'name: "net"  # a comment\ninput: "data"\n' + "".join(f"input_dim: {size}\n" for size in self.shape)
        for name, kind, rest in self.layers:
            opening = f"layers {{ type: {old_name(kind)}" if is_old else f'layer {{ type: "{kind}"'
            text += f'{opening} name: "{name}" {rest} }}\n'
        (folder / "deploy.prototxt").write_text(text)
        (folder / "net.caffemodel").write_bytes(caffemodel(self.weights, is_old))
        return folder / "deploy.prototxt", folder / "net.caffemodel"
