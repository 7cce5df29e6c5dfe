"""OpenAI's chat, completions and embeddings, for the HTTP door and for jobs."""
