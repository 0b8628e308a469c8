"""Counts and logs requests and replicas, and exposes the counts to Prometheus."""
