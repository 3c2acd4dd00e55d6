"""The models, the training loop, metrics and the report. `training.train` is the way in."""
