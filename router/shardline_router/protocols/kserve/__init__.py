"""Speaks KServe v2 over HTTP and gRPC, as Triton Inference Server does with TensorRT-LLM."""
