"""Codecs for the APIs that callers speak. They do no I/O."""
