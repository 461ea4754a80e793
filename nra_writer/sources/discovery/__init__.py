"""Finds a source's files, and the splits and fields that their paths give."""
