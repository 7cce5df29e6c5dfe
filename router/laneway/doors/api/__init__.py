"""The routes of the HTTP door: OpenAI's APIs and Anthropic's."""
