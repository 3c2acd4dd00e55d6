"""`embedrock serve`. One process keeps the `versions` of a model, and each worker's `app` answers from the newest."""
