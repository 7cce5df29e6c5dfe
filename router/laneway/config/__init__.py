"""The configuration: its schema, its loading, and the adapters that it can name."""
