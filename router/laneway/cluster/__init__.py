"""Shares load and budgets among several gateway replicas, so that they act as one."""
