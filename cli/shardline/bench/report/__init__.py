"""Results as a table, a CSV file and a plot."""
