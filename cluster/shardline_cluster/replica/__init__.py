"""One replica: its place, its rank actors and the calls to them."""
