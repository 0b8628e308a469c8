"""`shardline serve`: the process that joins the router to the cluster."""
