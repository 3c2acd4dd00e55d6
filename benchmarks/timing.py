"""How every benchmark times its sides and prints its table."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence

ROUNDS = 7
SETTLE_SECONDS = 0.03  # lets the other side's idle threads stop spinning


def medians(sides: Mapping[str, Callable[[int], object]], calls: int = 20, rounds: int = ROUNDS) -> dict[str, float]:
    """Each side's median seconds a call. Sides take turns, each calling `side(0)` to `side(calls - 1)`.

    The first round warms up, and is not counted.
    """
    samples: dict[str, list[float]] = {name: [] for name in sides}
    for round_ in range(rounds + 1):
        for name, side in sides.items():
            time.sleep(SETTLE_SECONDS)
            for call in range(calls):
                start = time.perf_counter()
                side(call)
                if round_:
                    samples[name].append(time.perf_counter() - start)
    return {name: statistics.median(times) for name, times in samples.items()}


def print_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    """As Markdown, ready for the docs."""
    print()
    for row in (header, ["---"] * len(header), *rows):
        print("|", " | ".join(map(str, row)), "|", flush=True)


def milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:.3g} ms"
