"""Generated logs with histories."""

import numpy as np
import pandas as pd


def with_histories(rows, rule, seed=0, items=500):
    """With the rule "recent", a click is a candidate among the last eight items. Half of the others are older ones.

    With "order", it is a history whose last item is even and whose first is odd, and not the other way round.
    """
    random, log = np.random.default_rng(seed), []
    for click in random.integers(2, size=rows):
        history = random.choice(items, random.integers(12, 21), replace=False)
        item = random.choice(
            history[-8:] if click else history[:-8] if random.integers(2) else np.setdiff1d(range(items), history)
        )
        if rule == "order":
            history[[0, -1]] = history[[0, -1]] // 2 * 2 + [click, 1 - click]
            item = random.integers(items)
        log.append({"click": click, "item": f"i{item}", "history": [f"i{x}" for x in history]})
    return pd.DataFrame(log)


def events(users=300, seed=0, items=200):
    """Each user stays with one of ten shelves, and mostly takes the item after the last. One row for each step."""
    random, log = np.random.default_rng(seed), []
    for user in range(users):
        history = [user % 10 + 10 * int(random.integers(items // 10))]
        for _ in range(10):
            item = (history[-1] + 10 * (1 if random.random() < 0.7 else int(random.integers(items)))) % items
            about = {
                "shelf": f"s{item % 10}",
                "tags": [f"t{item % 3}", f"u{item % 7}"],
                "look": [np.sin(item), np.cos(item), item / 7],
            }
            log.append({"user": f"u{user}", "history": list(history), "item": item, **about})
            history.append(item)
    return pd.DataFrame(log)
