"""`make test-gpu` and `make gpu-kit`."""
