"""A run whose checkpoints were damaged goes on from what is whole, and never blocks a fresh one."""

import pytest

import embedrock as er
from embedrock.models.listener import Listener
from embedrock.training import run as training
from embedrock.training.options import Job

OPTIONS = {"model": "lr", "batch_size": 300, "epochs": 3}
DAMAGE = {
    "cut manifest": ("manifest.json", lambda file: file.write_bytes(file.read_bytes()[:100])),
    "other manifest": ("manifest.json", lambda file: file.write_text("{}")),
    "cut tensors": ("*.safetensors", lambda file: file.write_bytes(b"")),
    "wrong bits": ("*.safetensors", lambda file: file.write_bytes(file.read_bytes()[:-4] + b"oops")),
    "lost tensors": ("*.safetensors", lambda file: file.unlink()),
}


def spoil(folder, how):
    pattern, change = DAMAGE[how]
    change(min(folder.glob(pattern)))


@pytest.fixture
def out(log, tmp_path):
    """A run that was stopped in its second epoch, with `best` and a later `latest`."""

    class Interrupting(Listener):
        def progress(self, stage, share):
            if stage == "epoch 2" and share > 0.5:
                raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        training.run(Job(log["train"], log["valid"], out=tmp_path, checkpoint_every=0, options=OPTIONS), Interrupting())
    return tmp_path


@pytest.mark.parametrize("how", DAMAGE)
def test_without_latest_a_run_resumes_from_best_to_the_same_bits(log, out, how):
    spoil(out / "unfinished" / "latest", how)
    with pytest.warns(UserWarning, match="latest: .* Resuming from .*best"):
        resumed = er.train(log["train"], valid=log["valid"], out=out, resume=True, checkpoint_every=0)
    whole = er.train(log["train"], valid=log["valid"], **OPTIONS)
    assert resumed.predict(log["test"]).tolist() == whole.predict(log["test"]).tolist()


@pytest.mark.parametrize("how", DAMAGE)
@pytest.mark.parametrize("epochs", [1, 3])
def test_without_best_the_latest_takes_its_place_and_is_measured(log, out, how, epochs):
    spoil(out / "unfinished" / "best", how)
    with pytest.warns(UserWarning, match="has not finished"):
        er.Model.load(out)
    with pytest.warns(UserWarning, match="best: .* Resuming from .*latest"):
        model = er.train(log["train"], valid=log["valid"], out=out, resume=True, epochs=epochs)
    assert er.Model.load(out).evaluate(log["valid"])["logloss"] == model.results["valid"]["logloss"]


@pytest.mark.filterwarnings("ignore:Starting afresh")
@pytest.mark.parametrize("how", DAMAGE)
def test_with_nothing_whole_resuming_is_refused_and_a_fresh_run_starts(log, out, how):
    for folder in (out / "unfinished").iterdir():
        spoil(folder, how)
    with pytest.raises(er.InvalidArgumentError, match="Leave resume= out"):
        er.train(log["train"], out=out, resume=True)
    er.train(log["train"], out=out, **OPTIONS)
    assert not (out / "unfinished").exists()


@pytest.mark.parametrize("how", [x for x in DAMAGE if x != "other manifest"])
def test_a_fresh_run_replaces_a_damaged_model(log, tmp_path, how):
    er.train(log["train"], out=tmp_path, **OPTIONS)
    spoil(tmp_path, how)
    er.train(log["train"], out=tmp_path, **OPTIONS)
    assert er.Model.load(tmp_path).results["epochs"] == 3
