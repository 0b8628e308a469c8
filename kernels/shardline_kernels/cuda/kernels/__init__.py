"""The Triton kernels, their launchers, and the layouts of the weights and batches that they read."""
