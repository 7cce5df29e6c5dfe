"""OpenAI's chat, completions and embeddings, for the HTTP server and for jobs."""
