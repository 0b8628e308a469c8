"""A rank as a process: its links, the shards that it holds, and what it reports of itself."""
