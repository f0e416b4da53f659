"""A model for ONNX Runtime, in which the parts that Tunery makes faster are custom operators."""
