"""Parquet, Arrow, JSON, XML and CSV."""
