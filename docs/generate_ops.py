"""Writes ops.md from the ops' signatures and docstrings: `python docs/generate_ops.py`."""

import inspect
import re
from collections.abc import Callable, Iterable
from pathlib import Path

from embedrock import raw_ops, risc

PAGE = Path(__file__).with_name("ops.md")
RAW_SECTIONS = {
    "risc_elementwise": "Elementwise",
    "risc_arrays": "Arrays",
    "risc_linalg": "Matrices, signals and images",
    "risc_control": "Branches and loops",
    "segment": "Sparse segments",
    "execute": "Running programs",
    "tpu_embedding": "Setting up a TPU embedding",
    "tpu_embedding_stacks": "The older enqueue ops",
    "tpu_embedding_step": "A step of a TPU embedding",
}
SECTION = re.compile(r"^(Args|Attributes|Returns|Yields|Raises|Example):\n", re.MULTILINE)
TEMPLATE = """\
<!-- Made by generate_ops.py. Edit that or the docstrings, and run it. -->

# Ops

There are two sets of names for one set of operations. `er.risc` follows NumPy, and is the one to write models and
optimizers in. `er.raw_ops` follows TensorFlow, for code that is being ported. Both run at once on arrays, or become
part of a [program](programs.md) when they are traced.

| | `er.risc` | `er.raw_ops` |
| --- | --- | --- |
| mixed dtypes | promoted; a Python number takes the array's dtype | an error |
| mixed shapes | broadcast | an error |
| dtypes | floats, and integers and bools where they make sense | the four floats, unless the op says otherwise |

In both:

- A result is a new array, and no input is written.
- float16 and bfloat16 are computed in float32, and each op rounds once.
- NaN and infinity are ordinary values. They raise and warn of nothing.
- An axis may be negative. An entry in an array of indices may not.
- An argument that decides a shape cannot be a traced value.
- Bad input raises `er.InvalidArgumentError`, and so does a result too large for the machine's memory.

Every op from floats to floats has a gradient, except loops and bitcasts that change the precision.

Each op's docstring gives its arguments, result and errors, and an example: see `help(er.risc.take)`.

## `er.risc`

A traced value has the arithmetic, comparison and bitwise operators other than shifts, `@`, `len`, iteration, and
`shape`, `dtype`, `ndim`, `size`, `T`, `mT`, `astype`, `reshape`, `transpose`, `squeeze`, `sum`, `mean`, `max` and
`min`. Its subscripts are integers, slices, `None` and `...`, or one array of indices among slices.

A function with a NumPy name means what it does in NumPy, unless the table says otherwise, but lacks the rarer
keywords, such as `out` and `dtype`.

{risc}

Images are `[batch, height, width, channels]`. With `padding="VALID"` a window stays inside the image. With `"SAME"`
an axis has `ceil(size / stride)` places, and is padded evenly to fit them, with an odd cell at the end.

## `er.raw_ops`

Each also takes `name=`, and ignores it. Integer inputs are int32, int64, or Python numbers and lists. The ops that
run programs or work on a TPU embedding have state, and cannot be traced.
[Coming from TPUEmbedding](from-tpu.md#the-raw-ops) shows the latter in use, with the 28 that load and retrieve tables.

{raw}
"""


def table(functions: Iterable[Callable[..., object]]) -> str:
    rows = [f"| `{f.__name__}{signature(f)}` | {summary(f)} |" for f in functions]
    return "\n".join(["| op | what it does |", "| --- | --- |", *rows])


def summary(function: Callable[..., object]) -> str:
    """Return the docstring's text before its first section, as one table cell."""
    text = SECTION.split(inspect.cleandoc(function.__doc__ or ""))[0]
    return " ".join(text.split()).replace("|", r"\|")


def signature(function: Callable[..., object]) -> inspect.Signature:
    parameters = inspect.signature(function).parameters.values()
    return inspect.Signature([parameter.replace(annotation=parameter.empty) for parameter in parameters])


def page() -> str:
    modules = {title: getattr(raw_ops, name) for name, title in RAW_SECTIONS.items()}
    return TEMPLATE.format(
        risc=table(filter(inspect.isfunction, (getattr(risc, name) for name in risc.__all__))),
        raw="\n\n".join(
            f"### {title}\n\n{table(getattr(module, name) for name in module.__all__)}"
            for title, module in modules.items()
        ),
    )


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
