"""Hosts a router: in `shardline serve` itself, or in a Ray actor under --detach."""
