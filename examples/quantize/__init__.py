"""Quantization-aware training on digits, from a float network to an ONNX model."""
