"""Makes several routers act as one: they share their counts and their metrics through a coordinator."""
