"""Moves arrays to the CUDA back end's device and back. In Triton's interpreter that device is the CPU."""

import dataclasses

import numpy as np
import torch

import embedrock.torch
from embedrock.backends import get_backend
from embedrock.backends.devices import DeviceArray


def to_device(array):
    return get_backend("cuda").place(np.asarray(array)).tensor


def on_device(x):
    """A batch, or a dict or tuple, with tensors in place of its arrays."""
    if isinstance(x, dict):
        return {name: on_device(value) for name, value in x.items()}
    if isinstance(x, tuple):
        return tuple(map(on_device, x))
    if dataclasses.is_dataclass(x):
        return type(x)(**on_device(vars(x)))
    return to_device(x) if isinstance(x, np.ndarray) else x


def move(model, target):
    """`model.to(target)`. The interpreter has no CUDA tensors for that to make, so there only the tables move."""
    if torch.cuda.is_available():
        return model.to(target)
    for module in model.modules():
        if isinstance(module, embedrock.torch.Embedding):
            module._move(target)
    return model


def to_host(tensor):
    if isinstance(tensor, tuple):
        return tuple(map(to_host, tensor))
    assert isinstance(tensor, torch.Tensor)
    assert tensor.device == get_backend("cuda").gpu.device
    return np.asarray(DeviceArray(tensor))
