"""The HTTP interface: a translation between OpenAI's shapes and the router's own."""
