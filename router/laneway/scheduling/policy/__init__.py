"""Decides where a request goes or whether it waits, by pricing each candidate endpoint."""
