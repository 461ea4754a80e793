"""The bytes of an archive: writing, reading and verifying them. docs/format.md describes the format."""
