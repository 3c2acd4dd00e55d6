"""Rows of Python's values with a column of every kind, and a label that depends on them."""

import datetime

import numpy as np

import embedrock as er

CITIES = ["Paris", "Zürich", "東京", " padded ", "7.0", None]
DAYS = [datetime.datetime(2024, 3, day, tzinfo=datetime.UTC) for day in range(1, 8)]


def make_rows(count, seed=0, users=40):
    """With more `users` than a model was trained on, some users, tags and days are unseen."""
    random, rows = np.random.default_rng(seed), []
    for _ in range(count):
        user, item, price = int(random.integers(users)), int(random.integers(30)), float(random.lognormal(3, 1))
        tags = [f"t{tag}" for tag in random.integers(users // 5, size=random.integers(4))]
        logit = 4 * ((user * 31 + item * 17) % 7 < 3) - 2 + np.log(price) - 3 + ("t1" in tags)
        row = {"user_id": user, "item_id": f"i{item}", "price": price, "age": int(random.integers(18, 80))}
        row |= {"city": CITIES[random.integers(6)], "member": bool(random.integers(2)), "tags": tags}
        row |= {"day": DAYS[random.integers(7)] + datetime.timedelta(days=30 * (user >= 40))}
        row = {name: None if random.random() < 0.05 else value for name, value in row.items()}
        rows.append(row | {"label": int(random.random() < 1 / (1 + np.exp(-logit))), "spend": 1000 + 50 * logit})
    return rows


def train(rows=600, **options):
    other = "spend" if options.get("label", "label") == "label" else "label"
    small = {"dim": 5, "layers": [8]} if options.get("model") not in ("lr", "fm") else {}
    return er.train(make_rows(rows), **{"epochs": 1, "ignore": [other], **small, **options})


def as_json(rows):
    return [row | {"day": row["day"] and row["day"].isoformat()} for row in rows]
