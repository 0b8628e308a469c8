"""Serves embeddings as OpenAI does, and reranking and scores as Cohere, Jina and vLLM do."""
