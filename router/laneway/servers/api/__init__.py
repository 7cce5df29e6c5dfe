"""The routes of the HTTP server: OpenAI's APIs and Anthropic's."""
