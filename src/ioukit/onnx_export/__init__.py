"""Translates ioukit's custom operators to standard ONNX operators, for `torch.onnx.export`."""
