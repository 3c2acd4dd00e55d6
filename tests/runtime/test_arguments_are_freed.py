import gc
import weakref

import numpy as np

import embedrock as er


def test_a_call_keeps_no_argument_until_the_next_collection():
    program, x = er.compile(lambda given: given["x"][0] + 1, {"x": [np.zeros(3)]}), np.zeros(3)
    gc.disable()
    try:
        program({"x": [x]})
        alive = weakref.ref(x)
        del x
        assert alive() is None
    finally:
        gc.enable()
