"""Anthropic's Messages API as a backend speaks it. Only `adapter` does any I/O."""
