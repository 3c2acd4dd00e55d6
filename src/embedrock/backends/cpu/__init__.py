"""The default back end: kernels that LLVM compiles for this processor, run on a pool of native threads."""
