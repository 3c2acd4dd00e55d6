"""Parses a TPU embedding configuration from a path, bytes or text, and refuses fields that we do not know."""

import codecs
import contextlib
import os
import re
from pathlib import Path
from typing import Any

from google.protobuf import text_format, unknown_fields
from google.protobuf.message import DecodeError, Message

from embedrock.decoding import Decoder
from embedrock.errors import InvalidArgumentError
from embedrock.tpu_config import schema
from embedrock.tpu_config.configuration import Source

# A binary message always holds these, as the tags of its fields, and text holds them only in UTF-16. The decoder
# cannot make this choice, since it takes a binary message for UTF-16.
_CONTROL_CHARACTER = re.compile(rb"[\x00-\x08\x0e-\x1f]")


def refusal(fault: str) -> InvalidArgumentError:
    return InvalidArgumentError(f"Cannot use the TPU embedding configuration: {fault.rstrip('.')}.")


def parse(source: Source) -> Any:
    data = _contents(source)
    is_binary = _CONTROL_CHARACTER.search(data) and not data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    message = _parse_binary(data) if is_binary else _parse_text(data)
    _check_optimizers(message)
    _check_known(message, "")
    return message


def _contents(source: Source) -> bytes:
    if isinstance(source, bytes | bytearray | memoryview):
        return bytes(source)
    if isinstance(source, str) and re.search(r"[{<\n]|^$", source) and not os.path.exists(source):
        return source.encode(errors="surrogatepass")
    if isinstance(source, str | os.PathLike):
        try:
            return Path(source).expanduser().read_bytes()
        except (OSError, ValueError, RuntimeError) as error:
            raise refusal(f"the file {os.fspath(source)!r} cannot be read ({error})") from None
    if hasattr(source, "SerializeToString"):
        return source.SerializeToString()
    raise refusal(f"expected a path, bytes, text or a protobuf message, but got {type(source).__name__}")


def _parse_binary(data: bytes) -> Any:
    try:
        return schema.TPUEmbeddingConfiguration.FromString(data)
    except (DecodeError, UnicodeDecodeError):
        raise refusal(
            f"its {len(data):,} bytes do not parse as a binary TPUEmbeddingConfiguration. "
            "It is truncated, damaged or something else"
        ) from None


def _parse_text(data: bytes) -> Any:
    try:
        text = Decoder().to_utf8(data).decode()
    except UnicodeDecodeError as error:
        raise refusal(f"it does not parse as binary, nor is it text in UTF-8 or UTF-16 (byte {error.start})") from None
    text = re.sub(r"\r\n?", "\n", text)  # or one comment would run to the end of a file with bare returns
    try:
        return text_format.Parse(text, schema.TPUEmbeddingConfiguration())
    except (text_format.ParseError, ValueError) as error:
        # The fields of unsupported optimizers are not in the schema, but the optimizer is the fault worth naming.
        lenient = schema.TPUEmbeddingConfiguration()
        with contextlib.suppress(text_format.ParseError, ValueError, RecursionError):
            text_format.Parse(text, lenient, allow_unknown_field=True)
        _check_optimizers(lenient)
        raise refusal(f"it does not parse as text, at line:column {str(error)[:300]}") from None


def _check_optimizers(message: Any) -> None:
    for table in message.table_descriptor:
        name = table.optimization_parameters.WhichOneof("optimizer")
        if name and schema.OPTIMIZERS[name].name is None:
            raise refusal(
                f"table {table.name!r} uses the optimizer {name}, which Embedrock does not have. "
                "Write its rule as an er.optimizers.Optimizer, and build the tables with er.TableConfig"
            )


def _check_known(message: Message, path: str) -> None:
    """Refuse unknown fields and enum values. Protobuf skips them, but they could change how a table trains."""
    advice = "which Embedrock does not know. It is damaged, or from a TensorFlow that has settings we cannot honour"
    if unknown := unknown_fields.UnknownFieldSet(message):
        raise refusal(f"{path.rstrip('.') or 'it'} has a field numbered {unknown[0].field_number}, {advice}")
    for field, value in message.ListFields():
        if field.enum_type and value not in field.enum_type.values_by_number:
            raise refusal(f"{path}{field.name} has the value {value}, {advice}")
        if isinstance(value, Message):
            _check_known(value, f"{path}{field.name}.")
        elif field.message_type:
            for index, item in enumerate(value):
                _check_known(item, f"{path}{field.name}[{index}].")
