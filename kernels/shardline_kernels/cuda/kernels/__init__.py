"""The Triton kernels, their launchers and their launch settings."""
