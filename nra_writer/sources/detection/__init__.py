"""Surveys a source's files, proposes readings of them, and checks each. Nothing here reads a sample."""
