"""Encodes a column of whole numbers as a category, in which `100000`, `100000.0` and `1e+05` are one id."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embedrock.data.columns.kinds.category import Category

SCIENTIFIC = r"^-?\d(\.\d+)?[eE]\+\d\d?$"


class IntegerId(Category):
    name = "integer id"

    def keys(self, texts: pa.StringArray) -> np.ndarray:
        """Hash each id, after rewriting as digits those that another program wrote as floats."""
        if pc.any(pc.ends_with(texts, "0")).as_py():
            texts = pc.replace_substring_regex(texts, r"^(-?\d+)[.,]00?$", r"\1")
        if pc.any(pc.match_substring(texts, "+")).as_py():
            numbers = pc.cast(pc.if_else(pc.match_substring_regex(texts, SCIENTIFIC), texts, None), pa.float64())
            exact = pc.and_(pc.equal(numbers, pc.floor(numbers)), pc.less(pc.abs(numbers), 2.0**53))
            texts = pc.coalesce(pc.cast(pc.cast(pc.if_else(exact, numbers, None), pa.int64()), pa.string()), texts)
        return super().keys(texts)


INTEGER_ID = IntegerId()
