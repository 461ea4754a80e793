"""Releases: sets of archives that are published together under a tag."""
