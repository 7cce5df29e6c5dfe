"""Searches for the cheapest fleet that keeps a trace on target, by simulating candidates."""
