"""`capture-onnx`: run a model in ONNX Runtime, and write it as a capture. Only this package imports either library."""
