"""Writes a model as one ONNX `file`: `columns` gives ids, `lookups` activations, and `ops` translates the network."""
