"""`embedrock serve`. The `keeper` copies each new version of a model, and each worker's `app` serves the newest."""
