"""Tells a client that called a route of vLLM, SGLang, llama.cpp, TGI or Ollama which of ours does that job."""

_ROUTES = {
    "POST /v1/completions": "/completion /completions /v1/completion /generate /generate_stream /api/generate "
    "/api/v1/generate /v1/complete",
    "POST /v1/chat/completions": "/chat/completions /api/chat /v1/chat /v1/chat/completion /invocations",
    "POST /v1/responses": "/responses",
    "POST /v1/messages": "/messages",
    "POST /v1/embeddings": "/embeddings /embedding /embed /api/embed /api/embeddings /v1/embed /v2/embed",
    "POST /v1/rerank": "/reranking /v1/reranking",
    "GET /v1/models": "/models /api/tags /api/show /api/ps /props /info /model_info /get_model_info",
    "POST /tokenize": "/v1/tokenize /apply-template",
    "POST /detokenize": "/v1/detokenize",
    "GET /health": "/ping /healthz /readyz /ready /health_generate /v1/health",
    "GET /metrics": "/load /get_load /slots /v1/metrics",
    "GET /openapi.json": "/docs /redoc",
    "GET /dashboard": "/",
    "GET /admin/status": "/get_server_info /is_sleeping /is_paused /version /api/version",
    "POST /admin/sleep": "/sleep /release_memory_occupation",
    "POST /admin/wake": "/wake_up /resume_memory_occupation",
    "POST /admin/pause": "/pause /pause_generation",
    "POST /admin/resume": "/resume /continue_generation",
    "POST /admin/load": "/update_weights_from_disk /api/pull",
    "POST /admin/models": "/models/load /api/create",
    "DELETE /admin/models/NAME": "/models/unload /api/delete",
    "POST /admin/flush-cache": "/reset_prefix_cache /flush_cache",
    "POST /admin/scale": "/scale_elastic_ep",
    "POST /admin/adapters": "/v1/load_lora_adapter /load_lora_adapter /lora-adapters",
    "DELETE /admin/adapters/NAME": "/v1/unload_lora_adapter /unload_lora_adapter",
    "--trainer-routes, on a port of their own": "/inference/v1/generate /server_info /get_world_size /update_weights "
    "/init_weight_transfer_engine /start_weight_update /finish_weight_update",
}
_OURS = {theirs: ours for ours, paths in _ROUTES.items() for theirs in paths.split()}


def route_advice(path: str) -> str:
    """Returns a sentence for the 404 of that path."""
    if path.startswith("/v1/v1/"):
        return "This client adds /v1 itself, so leave it out of the base URL."
    ours = _OURS.get(path.rstrip("/") or "/")
    return (
        f"Shardline does that with {ours}." if ours else "OpenAI's routes are under /v1, and /openapi.json lists all."
    )
