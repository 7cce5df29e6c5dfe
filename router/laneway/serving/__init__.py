"""Serves a request, from admission through scheduling and retries to its bill."""
