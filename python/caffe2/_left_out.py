"""The modules of Caffe2 that Demitasse lacks. Importing one says why, and what to do."""

import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NoReturn, cast

# The names are those after `caffe2.`, and each stands for its submodules too.
REASONS = {
    "it served a vendor's library or accelerator; demitasse.load runs the plain net fast, or export that to ONNX": """
        python.fakefp16_transform_lib python.fakelowp python.ideep python.ideep_test_util python.mkl
        python.mkl_test_util python.onnx.onnxifi python.trt quantization
    """,
    "it is a script and no library; run your copy of it with Demitasse installed": """
        experiments python.benchmark_generator python.embedding_generation_benchmark python.examples
        python.lstm_benchmark python.numa_benchmark python.rnn.lstm_comparison
    """,
    "it helped to build, document or test Caffe2 itself": """
        core distributed perfkernels proto.gen_proto_typestubs_helper python.binarysize python.docs
        python.convert python.extension_loader python.hip_test_util python.layer_test_util python.lazy
        python.onnx.tests python.optimizer_test_util python.rnn.rnn_cell_test_util
    """,
    "use the command `demitasse convert`, or caffe2.python.onnx.backend": "python.onnx.backend_cpp_rep python.onnx.bin",
    "its errors are RuntimeErrors here": "python.onnx.error",
    "it was a dashboard for Print's and Summarize's files; plot those with Matplotlib or TensorBoard": "python.mint",
    "it held add-ons for other projects; Gloo's and NCCL's operators are built in": "contrib",
}


def reason_for(module: str) -> str | None:
    for reason, names in REASONS.items():
        if any(f"{module}.".startswith(f"caffe2.{name}.") for name in names.split()):
            return reason
    return None


class _Refuser:
    """The last of the finders, which is asked only for modules that do not exist."""

    def find_spec(self, name: str, path: Any = None, target: ModuleType | None = None) -> ModuleSpec | None:
        return ModuleSpec(name, cast(Any, self)) if reason_for(name) else None

    def create_module(self, spec: ModuleSpec) -> NoReturn:
        # With a `name`, `from package import module` would replace the message by Python's own.
        raise ModuleNotFoundError(f"Demitasse has no {spec.name}: {reason_for(spec.name)}")

    def exec_module(self, module: ModuleType) -> None:
        """Never reached, but a loader must have it."""


def install() -> None:
    sys.meta_path.append(_Refuser())
