"""Tells what a column's name suggests of its values."""

import re

from embedrock.data.sources.names import CRITEO_NUMBERS

_IDS = {"id", "ids", "idx", "uid", "key", "code", "zip", "hash", "sku", "user", "item", "userid", "itemid"}
_CODE_ENDINGS = {"id", "uid", "userid", "itemid", "code", "ip", "sku", "version", "zip"}
_MEASURES = {"age", "amount", "count", "days", "duration", "num", "price", "score", "seconds", "total", "year"}
_THINGS = (
    "account|ad|advertiser|app|article|author|brand|campaign|category|city|client|customer|device|event|group|item|job|"
    "member|merchant|movie|order|page|person|player|post|product|publisher|query|seller|session|shop|site|store|user|video"
)
_RUN_TOGETHER = re.compile(rf"\b({_THINGS}) ?(id|no|nr|number)$|(code|sku)$")
_THE_TIME = re.compile(
    r"(event|click|log|request|impression|view)?(time|date|datetime|timestamp|ts|dt)|(created|clicked|viewed|shown)at"
)
_TIME = re.compile(
    r"\b((date|event|click|start|end|created?|updated?|unix|log)?(time|date)|\w*timestamp|epoch|unix|ts|dt|day|at|when"
    r"|created|updated|modified)\b(?!.*\b(id|key)$)"
)


def _words(name: str) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)] or [""]


def is_an_id(name: str) -> bool:
    words = _words(name)
    return bool(_IDS.intersection(words) or words[-1] == "ip" or _RUN_TOGETHER.search(" ".join(words)))


def may_be_an_id(name: str) -> bool:
    """Tell whether a name ends in "id", as `WIDGETID` does, but `thyroid` too."""
    return bool(re.search(r"(?<!pa)(?<!b)(?<!val)id$", _words(name)[-1]))


def is_a_code(name: str) -> bool:
    """Tell whether a name suggests codes, so that even a value such as `1.10` is text."""
    return _words(name)[-1] in _CODE_ENDINGS


def is_a_measurement(name: str) -> bool:
    is_named = _MEASURES.intersection(_words(name)) and not name.lower().endswith("id")
    return bool(is_named) or name.upper() in CRITEO_NUMBERS


def is_a_time(name: str) -> bool:
    return bool(_TIME.search(" ".join(_words(name))))


def is_the_time(name: str) -> bool:
    """Tell whether a name is that of the event's own time, and not of a birthday, say."""
    return bool(_THE_TIME.fullmatch("".join(_words(name))))


def is_a_timestamp(name: str) -> bool:
    return "timestamp" in "".join(_words(name))
