"""A process may fork while another of its threads predicts."""

import subprocess
import sys
from pathlib import Path

import embedrock as er

FORKS_DURING_THE_FIRST_PREDICTION = """
import os, signal, sys, threading, time
import embedrock as er

model, importing = er.Model.load(sys.argv[1]), threading.Event()

def pause(frame, event, _):
    if frame.f_globals.get("__name__") == "embedrock.backends.cpu.dense" and not importing.is_set():
        importing.set()
        time.sleep(0.3)

threading.settrace(pause)
threading.Thread(target=model.predict, args=[sys.argv[2]]).start()
assert importing.wait(60)
if os.fork() == 0:
    signal.alarm(60)
    os._exit(len(model.predict(sys.argv[2])) != 400)
sys.exit(os.wait()[1] != 0)
"""


def test_a_child_predicts_whatever_its_parent_was_loading(log, tmp_path):
    er.train(log["train"], model="lr", epochs=1, out=tmp_path)
    subprocess.run([sys.executable, "-c", FORKS_DURING_THE_FIRST_PREDICTION, tmp_path, log["test"]], check=True)


def test_nothing_uses_the_cached_property_whose_lock_a_child_inherits():
    files = Path(er.__file__).parent.rglob("*.py")
    users = [file for file in files if "@functools.cached_property" in file.read_text()]
    assert not users
