"""The torch module in real processes, beside DistributedDataParallel."""

import os

import pytest
import rank_programs
import torch
from rank_programs import Trainer, in_processes

import embedrock.torch
from embedrock.exchange import ExchangeError


def assert_same_model(ranks, alone):
    for result in ranks:
        if isinstance(result, BaseException):
            raise result
    tables = {
        name: {slot: torch.cat([result["tables"][name][slot] for result in ranks]) for slot in slots}
        for name, slots in alone["tables"].items()
    }
    torch.testing.assert_close(tables, alone["tables"])
    for result in ranks:
        torch.testing.assert_close(result["dense"], alone["dense"])


@pytest.mark.parametrize("size", [2, 3])
def test_a_run_matches_one_process_and_any_number_restores_it(size, tmp_path):
    ranks = in_processes(size, rank_programs.whole_run, tmp_path / "sharded")
    alone = rank_programs.whole_run(tmp_path / "alone")
    assert_same_model(ranks, alone)
    torch.testing.assert_close([result["norm"] for result in ranks], [alone["norm"]] * size)
    torch.testing.assert_close(torch.cat([result["weights"] for result in ranks]), alone["weights"])

    restored = embedrock.torch.Embedding.restore(tmp_path / "sharded")
    torch.testing.assert_close(
        restored.state_dict(), embedrock.torch.Embedding.restore(tmp_path / "alone").state_dict()
    )
    others = in_processes(5 - size, rank_programs.from_checkpoints, tmp_path / "sharded", restored.state_dict())
    for way in zip(*others, strict=True):
        assert_same_model(way, Trainer(restored).state())


@pytest.mark.slow
@pytest.mark.skipif(os.environ.get("TRITON_INTERPRET") != "1", reason="it is for Triton's interpreter")
def test_shards_on_gpus_send_rows_and_gradients_from_there():
    pytest.importorskip("triton")
    ranks = in_processes(2, rank_programs.on_gpus)
    assert_same_model(ranks, rank_programs.on_gpus())
    assert [result["floats"] for result in ranks] == [{"DeviceArray"}] * 2


def test_ranks_with_unequal_amounts_of_data_finish_under_join():
    batches = [[0], [1, 2, 3], []]
    assert_same_model(in_processes(3, rank_programs.uneven_data, batches), rank_programs.uneven_data(batches))


@pytest.mark.parametrize(
    "program", [rank_programs.bad_id, rank_programs.bad_rate, rank_programs.replaced_gradient, rank_programs.misuses]
)
def test_a_mistake_raises_on_both_ranks_and_training_goes_on(program):
    alone = Trainer()
    alone.loss(0).backward()
    alone.step()
    assert_same_model(in_processes(2, program), alone.state())


@pytest.mark.parametrize(("how", "timeout"), [("SIGKILL", 600), ("SIGSTOP", 5)])
def test_a_rank_that_dies_or_hangs_ends_the_other(how, timeout):
    """A death is seen at once: this test would give up long before its timeout."""
    survivor, lost = in_processes(2, rank_programs.lose_rank_1, how, timeout=timeout)
    assert isinstance(survivor, ExchangeError)
    assert lost is None
