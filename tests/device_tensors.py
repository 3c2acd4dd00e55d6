"""Moves arrays to the CUDA back end's device and back. In Triton's interpreter that device is the CPU."""

import numpy as np
import torch

from embedrock.backends import get_backend
from embedrock.backends.devices import DeviceArray


def to_device(array):
    return get_backend("cuda").place(np.asarray(array)).tensor


def to_host(tensor):
    assert isinstance(tensor, torch.Tensor)
    assert tensor.device == get_backend("cuda").torch_device
    return np.asarray(DeviceArray(tensor))
