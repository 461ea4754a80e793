"""Editing an archive by adding layers to it. Each layer is an archive of its own, which the usual build makes."""
