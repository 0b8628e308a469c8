"""`shardline bench`: measures a model in this process, or a server through HTTP."""
