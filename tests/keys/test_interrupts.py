"""A Ctrl-C at any point of an update leaves the whole step, or none of it."""

import itertools
import linecache
import sys

import numpy as np
import pytest
from engines import ones

import embedrock as er
from embedrock.embedding.engine import engine_of
from embedrock.embedding.formats import flat


def interrupt(function, line):
    """Raise KeyboardInterrupt before the so-manyth line that `function` runs. Return whether it has that many."""
    lines = itertools.count()

    def trace(frame, event, _):
        # Python never runs a handler between the end of a `with` block and the release of its lock.
        text = linecache.getline(frame.f_code.co_filename, frame.f_lineno)
        if event == "line" and ".lock:" not in text and next(lines) == line:
            raise KeyboardInterrupt
        return trace

    sys.settrace(trace)
    try:
        function()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(None)
    return False


@pytest.mark.parametrize("keys", [er.DynamicKeys(min_count=2), None])
def test_an_interrupted_update_changes_everything_or_nothing(keys):
    table = er.TableConfig("t", vocabulary_size=9, dim=2, optimizer=er.optimizers.Adam(), keys=keys)
    engine = er.Embedding({"x": er.FeatureConfig(table)})
    state = engine_of(engine).state

    def step(ids=(5, 5, 6, 7, 7, 1)):
        engine.apply_gradients({"x": np.array(ids)}, ones(len(ids), 2))

    step((1, 1, 2, 2, 6))
    before = flat.write(state)
    step()
    after, outcomes = flat.write(state), []
    for line in itertools.count():
        flat.load(state, {".".join(name): array for name, array in before.items()}, "", np.asarray)
        if not interrupt(step, line):
            break
        outcomes.append(state.step_count("t") == 2)
        np.testing.assert_equal(flat.write(state), after if outcomes[-1] else before)
    assert set(outcomes) == {False, True}
