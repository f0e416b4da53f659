"""Lower precision, as a rewrite of an ONNX graph into operators that ONNX Runtime runs too."""
