"""The bodies, replies and events of OpenAI's Responses API."""
