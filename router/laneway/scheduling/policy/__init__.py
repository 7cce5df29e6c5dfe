"""Where a request goes, and whether it waits: filter, price, pick."""
