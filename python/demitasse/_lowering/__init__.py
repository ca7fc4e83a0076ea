"""ONNX nodes as PyTorch code. `Model.to_torch`, `demitasse convert` and the CUDA device all run what this writes."""
