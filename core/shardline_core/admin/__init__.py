"""Defines the admin commands and operations, which the client, the router and the controller share."""
