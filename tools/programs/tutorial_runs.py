"""The scripts in `py_gen` of Caffe2's tutorials, with made-up data in place of each download.

They need matplotlib, scikit-image, scikit-learn, imageio, lmdb, requests, IPython, pydot and Graphviz's `dot`.
"""

from __future__ import annotations

import io
import json
import os
import shutil
import sys
import types
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from _scripts import figures, run_script, sizes, write_lmdb

CHECKOUT = "tutorials"
DATA = Path("caffe2_notebooks/tutorial_data")


def run(checkout: Path, name: str, edits: Mapping[str, str] | None = None) -> dict[str, Any]:
    os.environ["HOME"] = str(Path.cwd())
    return run_script(checkout / "py_gen" / f"{name}.py", edits=edits)


def fetch(blob: str) -> Any:
    from caffe2.python import workspace

    return workspace.FetchBlob(blob)


def add_module(name: str, **members: Any) -> None:
    sys.modules[name] = types.ModuleType(name)
    vars(sys.modules[name]).update(members)


def answer_downloads_with(text: str) -> None:
    """Stands in for the two modules of Python 2 through which a tutorial downloads text."""
    add_module("urllib2", urlopen=lambda address: io.StringIO(text))
    add_module("StringIO", StringIO=io.StringIO)


def copy_images(checkout: Path) -> None:
    shutil.copytree(checkout / "images", "images")
    for missing in "cell-tower.jpg", "mirror-image.jpg":
        if not Path("images", missing).exists():
            shutil.copy("images/flower.jpg", Path("images", missing))


def small_classifier() -> tuple[Any, Any]:
    """An init net and a predict net with the input and output of SqueezeNet."""
    import numpy as np

    from caffe2.python import core

    init, net = core.Net("init"), core.Net("predict")
    generator = np.random.RandomState(0)
    init.ConstantFill([], "data", shape=[1])
    init.GivenTensorFill([], "w", shape=[1000, 3, 3, 3], values=generator.normal(0, 0.01, 27000))
    init.GivenTensorFill([], "b", shape=[1000], values=generator.normal(0, 1, 1000))
    features = net.Conv(net.AddExternalInputs("data", "w", "b"), "conv", kernel=3, stride=32)
    net.AddExternalOutput(features.Relu([], "relu").AveragePool([], "pool", global_pooling=1).Softmax([], "softmaxout"))
    return init.Proto(), net.Proto()


def basics(checkout: Path) -> str:
    run(checkout, "Basics")
    return figures("shape of Y", fetch("Y").shape)


def control_ops(checkout: Path) -> str:
    """All but the last example, the gradient of a loop that overwrites its values, which the original refuses too."""
    run(checkout, "Control_Ops", {r"\A([\s\S]*)^with NetBuilder[\s\S]*": r"\1"})
    return figures("y_grad", fetch("y_grad"))


def python_op(checkout: Path) -> str:
    run(checkout, "Python_Op")
    return figures("y", fetch("y"))


def toy_regression(checkout: Path) -> str:
    # Python 3 does not round an array.
    run(checkout, "Toy_Regression", {r"\bround\(coe,": "round(coe[0],"})
    return figures("weights", fetch("y_pred_w"))


def image_preprocessing(checkout: Path) -> str:
    copy_images(checkout)
    run(checkout, "Image_Pre-Processing_Pipeline")
    return ""


def own_dataset(checkout: Path) -> str:
    kinds = ["setosa", "versicolor", "virginica"]
    answer_downloads_with("".join(f"{row / 10},1,2,3,Iris-{kinds[row % 3]}\n" for row in range(150)))
    # NumPy hands bytes to a converter on Python 3, unless it is told the encoding.
    run(checkout, "create_your_own_dataset", {"converters=": "encoding='ascii', converters="})
    return figures("labels", fetch("Y"))


def pretrained_models(checkout: Path) -> str:
    copy_images(checkout)
    answer_downloads_with("".join(f"{code}: 'class {code}',\n" for code in range(1001)))
    folder = Path("caffe2/caffe2/python/models/squeezenet")
    folder.mkdir(parents=True)
    init_net, predict_net = small_classifier()
    for name, net in ("init_net.pb", init_net), ("predict_net.pb", predict_net):
        (folder / name).write_bytes(net.SerializeToString())
    return figures("confidences", run(checkout, "Loading_Pretrained_Models")["preds"].max(axis=1))


def quickload(checkout: Path) -> str:
    copy_images(checkout)
    shutil.copy(checkout / "inference_codes.txt", ".")
    sys.path.append(str(checkout))
    init_net, predict_net = small_classifier()
    add_module("caffe2.python.models.squeezenet", init_net=init_net, predict_net=predict_net)
    names = run(checkout, "Model_Quickload")
    return figures("class and confidence", [names["curr_pred"], names["curr_conf"]])


def mnist(checkout: Path) -> str:
    import numpy as np

    digits = np.random.RandomState(0).randint(0, 256, [10, 1, 28, 28], np.uint8)
    rows = [(digits[row % 10], np.array(row % 10, np.int32)) for row in range(100)]
    for part in "train", "test":
        write_lmdb(DATA / "mnist" / f"mnist-{part}-nchw-lmdb", rows)
    edits = {**sizes(total_iters=5), r"batch_size=\d+": "batch_size=8", r"range\(100\)": "range(2)"}
    return figures("losses", run(checkout, "MNIST", edits)["loss"])


def immediate(checkout: Path) -> str:
    """The notebook in `experimental`, which has no script."""
    import numpy as np

    from caffe2.proto import caffe2_pb2
    from caffe2.python import core, utils

    (DATA / "mnist").mkdir(parents=True)
    database = core.C.create_db("leveldb", str(DATA / "mnist/mnist-train-nchw-leveldb"), core.C.Mode.new)
    transaction = database.new_transaction()
    row = np.random.RandomState(0).randint(0, 256, [1, 28, 28], np.uint8), np.array(0, np.int32)
    transaction.put("0", caffe2_pb2.TensorProtos(protos=map(utils.NumpyArrayToCaffe2Tensor, row)).SerializeToString())
    del transaction, database

    cells = json.loads((checkout / "experimental/Immediate.ipynb").read_text(encoding="utf-8"))["cells"]
    code = "\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")
    Path("immediate.py").write_text(code, encoding="utf-8")
    os.environ["HOME"] = str(Path.cwd())
    # Jupyter's commands go, and so does the first Relu, which is there to show an error.
    edits = {"^%.*": "", r'\A([\s\S]*?)^.*"Relu".*': r"\1"}
    return figures("features", run_script(Path("immediate.py"), edits=edits)["feature_dimensions"])


def cifar10(checkout: Path) -> str:
    """Both parts, since the second goes on from the files of the first."""
    import imageio
    import numpy as np

    folder = DATA / "cifar10/cifar"
    classes = [f"class{number}" for number in range(10)]
    images = np.random.RandomState(0).randint(0, 256, [10, 32, 32, 3], np.uint8)
    for part in "train", "test":
        (folder / part).mkdir(parents=True)
        for row in range(30):
            imageio.imwrite(folder / part / f"{row}_{classes[row % 10]}.png", images[row % 10])
    (folder / "labels.txt").write_text("\n".join(classes))
    data = sizes(validation_count=10, validation_images=10, training_net_batch_size=4)
    schedule = sizes(training_iters=4, validation_interval=1, checkpoint_iters=2)
    first = run(checkout, "CIFAR10_Part1", {**data, **schedule})
    run(checkout, "CIFAR10_Part2", {**sizes(test_iters=3, training_iters=3), ",100,": ",4,", "xrange": "range"})
    return figures("losses", [*first["loss"], fetch("loss")])


def multi_gpu(checkout: Path) -> str:
    """The solutions, which follow the exercises and start with their own imports."""
    import imageio
    import numpy as np

    noise = np.random.RandomState(0).randint(0, 256, [4, 256, 256, 3], np.uint8)
    files = [imageio.imwrite("<bytes>", image, format="png") for image in noise]
    rows = [(np.array([file], object), np.array([number % 2], np.int32)) for number, file in enumerate(files)]
    for part in "train", "val":
        write_lmdb(DATA / "resnet_trainer" / f"imagenet_cars_boats_{part}", rows)
    edits = {
        r"\A[\s\S]*^(?=from caffe2.python import core)": "",
        **sizes(train_data_count=4, test_data_count=4, batch_per_device=2, num_epochs=1),
        # Python 3 counts only with integers.
        r"(?<=in range\(test_data_count )/": "//",
    }
    run(checkout, "Multi-GPU_Training", edits)
    return figures("softmax", fetch("gpu_0/softmax"))


CASES = {
    case.__name__: case
    for case in (
        basics,
        control_ops,
        python_op,
        toy_regression,
        image_preprocessing,
        own_dataset,
        pretrained_models,
        quickload,
        mnist,
        immediate,
        cifar10,
        multi_gpu,
    )
}
