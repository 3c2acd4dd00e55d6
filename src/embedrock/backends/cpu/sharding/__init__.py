"""The kernels of a sharded step: `cutting` turns a batch into shares, and `entries` adds up answers and gradients."""
