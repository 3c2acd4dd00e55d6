"""Two-tower retrieval on MovieLens, with in-batch negatives corrected for popularity (Yi and others, 2019).

    python examples/two_tower.py ml-latest-small/ratings.csv

The data is GroupLens's (F. Maxwell Harper and Joseph A. Konstan, 2015), and is not included. Files need the columns
userId, movieId and rating, or user_id, movie_id and liked. Ratings of four stars or more count, and a random fifth of
them is held out.
"""

import argparse

import numpy as np
import pyarrow
import pyarrow.csv
import torch
from torch import nn

import embedrock as er
import embedrock.torch

DIM, BATCH, HISTORY, TEMPERATURE, TOP = 64, 256, 30, 0.15, 20


def read_likes(paths: list[str]) -> tuple[torch.Tensor, torch.Tensor]:
    """The user and the film of each like, numbered from 0 and ordered by user."""
    table = pyarrow.concat_tables(map(pyarrow.csv.read_csv, paths))
    column = {name.lower().replace("_", ""): table[name] for name in table.column_names}
    liked = column["rating"].to_numpy() >= 4 if "rating" in column else column["liked"].to_numpy() == 1
    users, films = (np.unique(column[name].to_numpy()[liked], return_inverse=True)[1] for name in ("userid", "movieid"))
    return torch.from_numpy(np.unique([users, films], axis=1)).unbind()


class TwoTowers(nn.Module):
    """A user is the mean of the films they liked. A third table learns how often each film is in a batch."""

    def __init__(self, films: int, seed: int) -> None:
        super().__init__()
        vectors = {"vocabulary_size": films, "dim": DIM, "optimizer": er.optimizers.Adagrad(learning_rate=0.3)}
        estimator = er.optimizers.FrequencyEstimator(tau=0.1, max_delta=100)
        features = {
            "history": er.FeatureConfig(er.TableConfig("history", combiner="mean", **vectors), invalid_ids="drop"),
            "film": er.FeatureConfig(er.TableConfig("film", **vectors)),
            "gap": er.FeatureConfig(er.TableConfig("gap", vocabulary_size=films, dim=1, optimizer=estimator)),
        }
        self.tables = embedrock.torch.Embedding(features, seed=seed)

    def forward(self, histories: er.Ragged, films: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Each user's score for each film, and the log of the chance that a batch holds the film."""
        users, found = self.tables({"history": histories})["history"], self.tables({"film": films, "gap": films})
        scores = nn.functional.normalize(users) @ nn.functional.normalize(found["film"]).T / TEMPERATURE
        return scores, -found["gap"].detach().log().T


def train(model: TwoTowers, users: torch.Tensor, likes: er.Ragged, epochs: int, correct: bool) -> None:
    sparse, films, counts = model.tables.optimizer(), likes.values, likes.offsets.diff()
    for _ in range(epochs):
        for examples in torch.randperm(len(users)).split(BATCH):
            who = users[examples, None]
            drawn = likes.offsets[who] + (torch.rand(len(who), HISTORY) * counts[who]).long()
            history = torch.where(drawn == examples[:, None], -1, films[drawn])  # the answer is no part of the question
            candidates, answers = films[examples].unique(return_inverse=True)
            scores, log_chances = model(er.Ragged(history.flatten(), torch.arange(len(who) + 1) * HISTORY), candidates)
            nn.functional.cross_entropy(
                scores - log_chances if correct else scores, answers, reduction="sum"
            ).backward()
            sparse.step()
            sparse.zero_grad()


def recall(scores: torch.Tensor, seen: torch.Tensor, wanted: torch.Tensor) -> float:
    """The share of a user's held-out likes among their top films that are new to them, averaged over users."""
    hits = wanted.gather(1, scores.masked_fill(seen, -torch.inf).topk(TOP).indices).sum(1)
    return (hits / wanted.sum(1)).nanmean().item()


def main(paths: list[str], epochs: int, seed: int) -> None:
    torch.manual_seed(seed)
    users, films = read_likes(paths)
    kept = torch.rand(len(users)) >= 0.2
    seen, wanted = torch.zeros(2, users.max() + 1, films.max() + 1, dtype=torch.bool)
    seen[users[kept], films[kept]] = wanted[users[~kept], films[~kept]] = True
    likes = er.Ragged(films[kept], nn.functional.pad(seen.sum(1).cumsum(0), (1, 0)))

    print(f"recall@{TOP}")
    print(f"{recall(seen.sum(0).float().expand_as(seen), seen, wanted):.3f}  most popular")
    for correct in (False, True):
        model = TwoTowers(seen.shape[1], seed)
        train(model, users[kept], likes, epochs, correct)
        with torch.no_grad():
            scores, _ = model(likes, torch.arange(seen.shape[1]))
        print(f"{recall(scores, seen, wanted):.3f}  two towers, {'with' if correct else 'without'} the correction")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("paths", nargs="+", metavar="FILE")
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--seed", type=int, default=0)
    main(**vars(parser.parse_args()))
