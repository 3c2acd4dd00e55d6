"""Writes a model as one ONNX file. `columns` turn raw values into activations, and `ops` translate the network."""
