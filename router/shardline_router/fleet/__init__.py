"""The replicas as the router sees them: links, load and the choice among them."""
