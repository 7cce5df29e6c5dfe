"""The bodies, replies, events and errors of Anthropic's Messages API."""
