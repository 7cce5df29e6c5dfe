"""What an operator does while the gateway runs: usage, keys, drains, and reports on requests."""
