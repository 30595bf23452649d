"""`kpconv export`: a model as one ONNX file."""
