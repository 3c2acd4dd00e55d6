"""Where the pickles of release 0.1.0 look for `er.train`."""

from embedrock import lazy

train = lazy.module("embedrock.training.api").train
