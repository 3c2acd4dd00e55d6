"""TensorFlow's TPUEmbeddingConfiguration as plain data. It needs the protobuf library, but not TensorFlow."""

from embedrock.tpu_config.configuration import Configuration, Feature, Quantization, Source, Table

__all__ = ["Configuration", "Feature", "Quantization", "Source", "Table", "read"]


def read(source: Source) -> Configuration:
    """Read a configuration, binary or text, from a path, from its bytes or text, or from TensorFlow's message."""
    from embedrock.tpu_config import parsing, translation  # deferred, since it imports protobuf

    return translation.translate(parsing.parse(source))
