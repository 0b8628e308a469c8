"""The CUDA back end: Triton kernels, cuBLAS through torch, and CUDA graphs."""
