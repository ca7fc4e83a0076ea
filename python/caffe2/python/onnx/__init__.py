"""ONNX both ways, as old programs ask for it. It needs the `onnx` package."""
