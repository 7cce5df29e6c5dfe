"""Requests, events, errors and settings: the words that every other part uses."""
