"""What a worker runs. `shard_jobs`, `volume_steps` and `quality_steps` declare the steps, and the rest do the work."""
