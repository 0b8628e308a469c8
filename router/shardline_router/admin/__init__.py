"""The routes that change a running cluster, and the record of what they did."""
