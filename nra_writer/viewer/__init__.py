"""The local page of `nra-pipeline view`. It reads an archive, and writes nothing."""
