"""Learns an `Encoder` from the training data, which is parsed once if its first rows are like the rest.

How a column is read depends on its kind, which only a sample of all the rows can settle. So the first chunk gives a
guess, and the pass that draws the sample reads by that guess. If the sample proves it wrong, there is a second pass.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from embedrock.data.columns import kept_values
from embedrock.data.columns.choices import ColumnChoices
from embedrock.data.columns.encoder import Encoder, Schema, Usual
from embedrock.data.columns.inference import ONE_PER_ROW
from embedrock.data.columns.kinds.base import Column, Fitted, Past, Role
from embedrock.data.columns.kinds.vector import VECTOR
from embedrock.data.columns.rules import Rules
from embedrock.data.columns.schemas import SchemaFinder, check_some_are_used, read_alike
from embedrock.data.dataset import leaks, splits
from embedrock.data.dataset.findings import MOST_NEGATIVES
from embedrock.data.dataset.passes import Passes
from embedrock.data.dataset.survey import Survey
from embedrock.data.messages import Warn, plural, quote, quote_all
from embedrock.data.sources.chunks import Selection
from embedrock.data.sources.names import fold, match_names
from embedrock.data.sources.source import Source
from embedrock.data.sources.text import ITEM_END
from embedrock.errors import InvalidArgumentError


class Earlier(NamedTuple):
    """Holds what a dataset takes over. With a `past`, it is that of a model which is continued."""

    schema: Schema  # an `Encoder` fixes the columns. Any other is kept if the data has its columns
    past: Mapping[str, Past] = {}  # by table
    values: kept_values.Arrays | None = None
    moments: Sequence[Sequence[float]] | None = None


class Fit(NamedTuple):
    encoder: Encoder
    summaries: list[dict[str, Any]]  # of each column, as the results show it
    survey: Survey  # which holds the rows
    values: kept_values.Arrays | None


def fit_encoder(
    source: Source, choices: ColumnChoices, earlier: Earlier | None, *, holds_out: bool, counts_held: bool, seed: int
) -> Fit:
    warn, past, before = source.warn, earlier.past if earlier else {}, earlier and earlier.schema
    fixed = None
    if isinstance(before, Encoder):
        before = fixed = _with_asides(before, choices.asides | ({} if holds_out else {"time": None}), warn)
        selection = fixed.selection(labelled=True)
        if needed := list(match_names(choices.ignore, [column.name for column in fixed.used], "The model")):
            raise InvalidArgumentError(f"--ignore: {quote_all(needed)} is a feature of the model that is continued.")
        passes = Passes(source, replace(selection, trained={*selection.trained, *choices.ignore}, names_new=True))
    else:
        asides = {fold(name) for name in choices.asides.values() if name}
        skipped = [name for name in choices.ignore if fold(name) not in asides]
        passes = Passes(source, Selection(label=(*choices.labels, choices.item or choices.label)[0], skipped=skipped))
    survey_of = functools.partial(Survey, passes=passes, seed=seed, past=past, counts_held=counts_held)
    by_position = holds_out and not choices.time
    split = splits.hold_by_position(seed, passes.start, passes.rows) if by_position else splits.HOLD_NOTHING
    finder, schema, survey = _survey(passes, choices, before, functools.partial(survey_of, split=split), holds_out)
    if schema.asides.time:
        survey = survey_of(passes, schema, survey.hold_latest(warn))
    fitted = survey.fit(choices.min_count)
    columns = [c if c.name in finder.flagged else _unless_useless(c, fitted.get(c.name)) for c in schema.columns]
    if not fixed:  # places that training never fills could not be learned
        columns = [replace(c, length=survey.sharers[c.name].longest) if c.shares else c for c in columns]
    check_some_are_used(columns, source.paths[0])
    used, negatives = [column for column in columns if column.role is Role.FEATURE], survey.findings.negatives
    may_move = holds_out and schema.rules is not Rules.FIRST and not (schema.asides.time or schema.item or counts_held)
    if may_move and (moved := leaks.split_for_copies(survey, [column.name for column in used], warn)):
        survey = survey_of(passes, replace(schema, columns=columns), moved)
        fitted = fitted | survey.fit(choices.min_count)
    encoder = Encoder(
        schema.labels,
        columns,
        asides=schema.asides._replace(time=None),
        lookups={column.table: fitted[column.name].lookup for column in used},
        decimal=passes.decimal or (fixed.decimal if fixed else None),
        order=fixed.order if fixed else finder.names,
        usual={c.name: Usual(fitted[c.name].missing, fitted[c.name].unseen) for c in used},
        negatives=sorted(negatives) if len(negatives) <= MOST_NEGATIVES else None,
    )
    survey.findings.warn_of_values(warn)
    in_first = {value for value, path in negatives.items() if path == next(iter(negatives.values()))}
    survey.findings.warn_of_negatives(
        schema.labels[0], fixed.negatives if fixed else encoder.negatives and in_first, warn
    )
    if schema.item:
        leaks.warn_of_item_leaks(schema.item, used, survey, warn)
    else:
        leaks.warn_of_label_leaks(schema.labels[0], used, *survey.sample(), warn)
    sizes = {codec.column.name: codec.table_size for codec in encoder.features}
    summaries = [
        _summarize(c, fitted.get(c.name), finder.commonest.get(c.name, []), sizes.get(c.name, 0)) for c in columns
    ]
    tables = list(encoder.lookups) if choices.keep_values else [*filter(None, [encoder.item])]
    values = (
        kept_values.collect(passes, encoder, tables, earlier and earlier.values, source.exchange) if tables else None
    )
    return Fit(encoder, summaries, survey, values)


def _with_asides(encoder: Encoder, named: Mapping[str, str | None], warn: Warn) -> Encoder:
    encoder, features = encoder.with_asides(named), [column.name for column in encoder.used]
    if (name := encoder.asides.weight) and name in features:
        raise InvalidArgumentError(f"--weight: {quote(name)} is a feature of the model that is continued.")
    if (name := encoder.asides.time) and name in features:
        warn(f"--time: {quote(name)} stays a feature, as it is in the model that is continued.")
    return encoder


def _survey(
    passes: Passes,
    choices: ColumnChoices,
    earlier: Schema | None,
    survey_of: Callable[..., Survey],
    holds_out: bool,
) -> tuple[SchemaFinder, Schema, Survey]:
    """Infer the schema, and survey the data by it: in one pass if the first chunk gives the right guess."""
    source = passes.source
    chunks, is_alone = iter(passes), source.exchange.size == 1
    if (first := next(chunks, None) if is_alone else passes.first) is None:
        raise InvalidArgumentError(f"{source} has 0 rows of data.")
    finder = SchemaFinder(choices, first, earlier, is_fixed=isinstance(earlier, Encoder), start=passes.start)

    def infer(warn: Warn) -> Schema:
        found = finder.infer(warn)
        return Schema(
            found.labels, found.columns, asides=found.asides if holds_out else found.asides._replace(time=None)
        )

    sampled, guess = (
        itertools.chain([finder.sample.add(first)] if is_alone else [], map(finder.sample.add, chunks)),
        None,
    )
    with contextlib.suppress(InvalidArgumentError):  # all the rows may tell otherwise
        guess = infer(lambda message: None) if is_alone else None  # ranks have parsed theirs already
    survey = guess and survey_of(sampled, guess)
    for _ in sampled:
        pass
    finder.sample.merge(source.exchange)
    if holds_out and (rows := finder.sample.rows) < splits.TENTH:
        raise InvalidArgumentError(
            f"{source} has {plural(rows, 'row')} of data, too few to keep a tenth for validation. "
            f"Give {splits.TENTH} or more, or --valid."
        )
    schema = infer(source.warn)
    if not (survey and read_alike(survey.schema, schema)):
        del survey
        survey = survey_of(passes, schema)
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
        "commonest": [
            text.strip(ITEM_END).replace(ITEM_END, "|")[:60] for text in commonest if size and column.kind is not VECTOR
        ],
        "table_rows": size,
    }
