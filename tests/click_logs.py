"""A small generated table with one column of each kind, for the tests of reading and training."""

import csv
import io

import numpy as np

CITIES = ["Paris", "Zürich", "São Paulo", "New York, NY", 'The "Big" Smoke', ""]


def make_rows(count=600, seed=0):
    """Rows of text. The label depends on the user, the price and the tags."""
    random = np.random.default_rng(seed)
    rows = []
    for _ in range(count):
        user, price = int(random.integers(20)), round(float(random.lognormal(3, 1)), 2)
        tags = random.choice(list("abcde"), random.integers(1, 4), replace=False)
        logit = 3 * (user % 2) - 2.5 + (np.log(price) - 3) + 2 * ("a" in tags)
        rows.append(
            {
                "label": str(int(random.random() < 1 / (1 + np.exp(-logit)))),
                "user_id": str(user),
                "price": "" if random.random() < 0.05 else repr(price),
                "city": CITIES[random.integers(len(CITIES))],
                "tags": "|".join(tags),
            }
        )
    return rows


def to_csv(rows, **dialect):
    text = io.StringIO()
    writer = csv.DictWriter(text, rows[0], **{"lineterminator": "\n", **dialect})
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def write(path, content):
    """Save rows as CSV, or text or bytes as they are."""
    content = to_csv(content) if isinstance(content, list) else content
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def changed(rows, **changes):
    """The rows with a function applied to each of the named columns."""
    return [row | {name: change(row[name]) for name, change in changes.items()} for row in rows]
