"""Parses the input files of jobs, without using the store."""
