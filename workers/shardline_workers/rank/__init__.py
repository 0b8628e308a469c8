"""Runs a rank as a process: its main loop, its links, its RPCs and the shards that it holds."""
