"""Predicts what would happen to a request on an endpoint. These functions change no state."""
