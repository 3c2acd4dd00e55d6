"""Learns an `Encoder` from the training data, which is parsed once if its first rows are like the rest.

How a column is read depends on its kind, which only a sample of all the rows can settle. So the first chunk gives a
guess, and the pass that draws the sample reads by that guess. If the sample proves it wrong, there is a second pass.
"""

import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import pyarrow as pa

from embedrock.data.columns import kept_values
from embedrock.data.columns.choices import ColumnChoices
from embedrock.data.columns.encoder import Encoder, Schema, Usual
from embedrock.data.columns.inference import ONE_PER_ROW
from embedrock.data.columns.kinds.base import Column, Fitted, Role
from embedrock.data.columns.rules import Rules
from embedrock.data.columns.schemas import SchemaFinder, check_some_are_used, read_alike
from embedrock.data.dataset import leaks, splits
from embedrock.data.dataset.findings import MOST_NEGATIVES
from embedrock.data.dataset.storage import Spool
from embedrock.data.dataset.survey import Survey
from embedrock.data.messages import plural
from embedrock.data.sources.chunks import Chunk, Selection
from embedrock.data.sources.decimal_marks import ASK
from embedrock.data.sources.source import Source
from embedrock.data.sources.text import ITEM_END
from embedrock.errors import InvalidArgumentError


class _Passes:
    """Yields a source's chunks as often as it is iterated. Those of a pipe or a stream are kept on disk for that."""

    def __init__(self, source: Source, selection: Selection) -> None:
        self.source, self._selection, self.decimal = source, selection, source.options.decimal
        self._kept = None if all(part.is_repeatable for part in source.parts) else Spool[Chunk]()

    def __iter__(self) -> Iterator[Chunk]:
        if self._kept:
            yield from self._kept
            return
        for chunk in self.source.chunks(self._selection):
            self.decimal = self.decimal or (ASK if chunk.decimal == "," else None)
            if self._kept is not None:
                compact = {
                    name: pa.concat_arrays([x]) for name, x in chunk.columns.items()
                }  # a slice pickles its whole
                self._kept.append(replace(chunk, columns=compact))
            yield chunk


def fit_encoder(
    source: Source, choices: ColumnChoices, earlier: Schema | None, *, holds_out: bool, seed: int
) -> tuple[Encoder, list[dict[str, Any]], Survey, kept_values.Arrays | None]:
    """Return the encoder, a summary of each column for the results, the survey with the rows, and any kept values.

    `earlier` is the schema of a run that is resumed, which is kept if the data has its columns.
    """
    passes, warn = _Passes(source, Selection(label=choices.label, skipped=choices.ignore)), source.warn
    finder, schema, survey = _survey(passes, choices, earlier, holds_out, seed)
    fitted = survey.fit(choices.min_count)
    columns = [c if c.name in finder.flagged else _unless_useless(c, fitted.get(c.name)) for c in schema.columns]
    check_some_are_used(columns, source.paths[0])
    used, negatives = [column for column in columns if column.role is Role.FEATURE], survey.findings.negatives
    may_move = holds_out and schema.rules is not Rules.FIRST
    if may_move and (split := leaks.split_for_copies(survey, [column.name for column in used], warn)):
        survey = Survey(passes, Schema(schema.labels, columns), split, seed)
        fitted = fitted | survey.fit(choices.min_count)
    encoder = Encoder(
        schema.labels,
        columns,
        lookups={column.table: fitted[column.name].lookup for column in used},
        decimal=passes.decimal,
        order=finder.names,
        usual={c.name: Usual(fitted[c.name].missing, fitted[c.name].unseen) for c in used},
        negatives=sorted(negatives) if len(negatives) <= MOST_NEGATIVES else None,
    )
    survey.findings.warn_of_values(warn)
    in_first = {value for value, path in negatives.items() if path == next(iter(negatives.values()))}
    survey.findings.warn_of_negatives(schema.labels[0], encoder.negatives and in_first, warn)
    leaks.warn_of_label_leaks(schema.labels[0], used, *survey.sample(), warn)
    sizes = {codec.column.name: codec.table_size for codec in encoder.features}
    summaries = [_summarize(c, fitted.get(c.name), finder.commonest[c.name], sizes.get(c.name, 0)) for c in columns]
    return encoder, summaries, survey, kept_values.collect(passes, encoder) if choices.keep_values else None


def _survey(
    passes: _Passes, choices: ColumnChoices, earlier: Schema | None, holds_out: bool, seed: int
) -> tuple[SchemaFinder, Schema, Survey]:
    """Infer the schema, and survey the data by it: in one pass if the first chunk gives the right guess."""
    source = passes.source
    split: splits.Split = splits.hold_by_position if holds_out else splits.hold_nothing
    if (first := next(chunks := iter(passes), None)) is None:
        raise InvalidArgumentError(f"{source} has 0 rows of data.")
    finder = SchemaFinder(choices, first, earlier)
    sampled = itertools.chain([finder.sample.add(first)], map(finder.sample.add, chunks))
    guess = None
    with contextlib.suppress(InvalidArgumentError):  # all the rows may tell otherwise
        guess = finder.infer(lambda message: None)
    survey = guess and Survey(sampled, guess, split, seed)
    for _ in sampled:
        pass
    if holds_out and (rows := finder.sample.rows) < splits.TENTH:
        raise InvalidArgumentError(
            f"{source} has {plural(rows, 'row')} of data, too few to keep a tenth for validation. "
            f"Give {splits.TENTH} or more, or --valid."
        )
    schema = finder.infer(source.warn)
    if not (survey and read_alike(survey.schema, schema)):
        del survey
        survey = Survey(passes, schema, split, seed)
    if survey.error:
        raise survey.error
    return finder, schema, survey


def _unless_useless(column: Column, fitted: Fitted | None) -> Column:
    if fitted and (fitted.is_identifier or fitted.missing == 1):
        return replace(column, reason=ONE_PER_ROW if fitted.missing < 1 else "empty", separator=None, role=Role.IGNORED)
    return column


def _summarize(column: Column, fitted: Fitted | None, commonest: list[str], size: int) -> dict[str, Any]:
    """Describe a column for the results, which are stored. So they hold no value of a column that is not used."""
    return column.to_stored() | {
        "missing": fitted.missing if fitted else 0.0,
        "rare": fitted.rare if fitted else 0.0,
        "commonest": [text.strip(ITEM_END).replace(ITEM_END, "|")[:60] for text in commonest if size],
        "table_rows": size,
    }
