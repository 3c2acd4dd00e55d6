"""The back end for NVIDIA GPUs: Triton kernels over torch tensors."""
