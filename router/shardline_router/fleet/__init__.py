"""Links the router to the replicas, and decides where each sequence runs."""
