"""ONNX graphs of a policy, for Unity and for workers."""
