import numpy as np
import pytest
from conformance import cases, tensor, tensors
from engines import engine_of

import embedrock as er

TOLERANCE = {"rtol": 1e-5, "atol": 1e-5}  # the vectors' own


@pytest.mark.parametrize("case", cases("lookups.jsonl"))
def test_lookups_match_tensorflow(case, device):
    table = tensor(case["table"])
    engine = engine_of(table, combiner=case["combiner"], device=device)
    batch = {
        "x": er.Ragged(tensor(case["values"]), tensor(case["offsets"]), case["weights"] and tensor(case["weights"]))
    }

    np.testing.assert_allclose(engine.lookup(batch)["x"], tensor(case["activations"]), **TOLERANCE)
    engine.apply_gradients(batch, {"x": tensor(case["activation_gradients"])})
    np.testing.assert_allclose(engine.retrieve("t")["parameters"], table - tensor(case["table_gradient"]), **TOLERANCE)


@pytest.mark.parametrize("case", cases("optimizers.jsonl"))
def test_optimizers_match_tensorflow(case, device):
    initial, final = tensors(case["initial"]), tensors(case["final"])
    optimizer = getattr(er.optimizers, case["optimizer"])(**case["hyperparameters"])
    rows, dim = initial["parameters"].shape
    table = er.TableConfig("t", vocabulary_size=rows, dim=dim, optimizer=optimizer)
    engine = er.Embedding({"x": er.FeatureConfig(table)}, device=device)
    if case["name"].endswith("fresh"):
        fresh = engine.retrieve("t")
        for slot in initial.keys() - {"parameters"}:
            np.testing.assert_array_equal(fresh[slot], fresh["parameters"] if slot == "weights" else initial[slot])

    engine.load("t", initial)
    for step in case["steps"]:
        engine.apply_gradients({"x": tensor(step["ids"])}, {"x": tensor(step["gradients"])})

    state = engine.retrieve("t")
    assert list(state) == list(final)
    for name in final:
        np.testing.assert_allclose(state[name], final[name], **TOLERANCE, err_msg=name)
