"""Messages name the command's flags. This rewrites them for a Python caller, who passes keywords."""

import contextlib
import re
from collections.abc import Iterator

from embedrock.errors import InvalidArgumentError

_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_WORD = r"(?:(?<=--model )|(?<=optimizer ))(?!must)[\w-]+"
_VALUE = rf"{_QUOTED}|-?\d[\d.e-]*(?<!\.)|VALUE|[.,](?= )|(?<=order )[dmy]{{3}}|{_WORD}"
_FLAG = re.compile(rf"(?<!\S)--([a-z][a-z\d-]+)(?: ({_VALUE}))?")


def as_keywords(message: str) -> str:
    """Rewrite the flags in a message as the keywords that a Python caller passes: `--l2 0` becomes `l2=0`."""

    def keyword(found: re.Match[str]) -> str:
        name, value = found[1].replace("-", "_"), found[2] or ""
        if name in ("numeric", "categorical", "ignore", "labels", "item_features") and value:
            value = "[]" if value == "''" else f"[{value}]"
        elif name in ("multi", "sequence") and value:
            value = "{" + value.replace("=", "': '") + "}"
        elif name in ("decimal", "date_order", "positive", "model", "optimizer") and value[:1] not in "'\"V":
            value = repr(value)
        elif name in ("keep_values", "refit"):
            value = "True"
        return f"{name}={value}"

    return _FLAG.sub(keyword, message)


@contextlib.contextmanager
def naming_keywords() -> Iterator[None]:
    """Have the errors that are raised inside name keywords instead of flags."""
    try:
        yield
    except InvalidArgumentError as error:
        error.args = (as_keywords(str(error)),)
        raise
