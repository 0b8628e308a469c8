"""The measurements behind docs/performance.md. Run each from the root, as `python -m benchmarks.NAME`."""
