"""Works out, with no I/O, whether replicas fit their nodes and GPUs before anything is loaded."""
