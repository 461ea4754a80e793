"""Duplicates, leaks between splits, and the report."""
