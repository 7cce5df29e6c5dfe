"""Applies the operator's policy to a call, to find its tenant, its class and its backends."""
