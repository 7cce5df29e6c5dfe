"""The wire formats of the HTTP APIs, as codecs with no I/O."""
