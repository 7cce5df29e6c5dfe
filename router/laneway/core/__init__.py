"""The requests, events, errors and settings that every other package uses."""
