"""`shardline batch`: runs a file of requests to its end, however often it is killed."""
