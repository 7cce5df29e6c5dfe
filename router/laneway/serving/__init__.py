"""A request's life, from its key to its bill."""
