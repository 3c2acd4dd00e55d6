"""Stands in for CUDA's driver, so that a machine without a GPU compiles, loads and launches kernels for an H100.

No kernel runs. Tensors are the host's. Triton must have been imported without TRITON_INTERPRET.
"""

import torch
import triton
from triton.backends.compiler import GPUTarget

from embedrock.backends.cuda import gpu


class H100:
    def __init__(self):
        self.utils = self

    def get_current_target(self):
        return GPUTarget("cuda", 90, 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_device_properties(self, device):
        return {"max_shared_mem": 227 << 10}

    def load_binary(self, name, binary, shared, device):
        return name, name, 0, 0, 1024

    def unload_module(self, module):
        pass

    def launcher_cls(self, source, metadata):
        assert set(source.signature.values()) == {"i64", "constexpr"}, source.signature
        assert not any(source.attrs.values()), "the kernel assumes that an argument is a multiple of 16"
        count = len(source.signature)

        def launch(x, y, z, stream, function, packed_metadata, launch_metadata, enter_hook, exit_hook, *arguments):
            assert len(arguments) == count

        return launch


def install():
    triton.runtime.driver.set_active(H100())
    gpu._find_device = lambda: torch.device("cpu")
