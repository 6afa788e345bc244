"""PyTorch networks, built from standard operators so that each exports to ONNX."""
