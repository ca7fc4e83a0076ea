//! The operators of Caffe2 that belong to vendors or to libtorch, each with what to use instead.

use demitasse_runtime::Registry;

pub(crate) fn register(ops: &Registry) {
    ops.leave_out(&["ATen"], "it called into libtorch; call the PyTorch function from a Python operator");
    ops.leave_out(&["SparseLengthsMax"], "it had only a CUDA kernel; use Gather and then LengthsMax");
    ops.leave_out(
        &["Onnxifi", "TensorRT"],
        "it handed part of a net to a vendor's runtime; use the net from before that rewrite, or export that to ONNX",
    );
    ops.leave_out(
        &[
            "FbFCPacked",
            "FbGemmPack",
            "FbGemmPackTranspose",
            "Int8ConvPackWeight",
            "Int8FCPackWeight",
            "Int8GenQuantParams",
        ],
        "it served FBGEMM's packed formats; give FC, Int8FC or Int8Conv the plain weights, which they pack themselves",
    );
    ops.leave_out(
        &["Int8LSTMUnit"],
        "it chose its own scales in each step; put LSTMUnit between Int8Dequantize and Int8Quantize",
    );
    ops.leave_out(
        &["ConvFusion", "CopyCPUToIDEEP", "CopyIDEEPToCPU"],
        "it belonged to IDEEP; use the net from before that rewrite, which demitasse.load fuses itself",
    );
    ops.leave_out(
        &["AVInput"],
        "VideoInput gives the frames; decode the sound in Python, and feed it through data_workers",
    );
    ops.leave_out(&["GetGPUMemoryUsage"], "it read Caffe2's CUDA allocator; call utils.GetGPUMemoryUsageStats");
    ops.leave_out(&["Crash", "LogFatal"], "it ended the process on purpose; ThrowException ends the run");
}
