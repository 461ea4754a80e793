"""What starts work: Prefect flows, their deployments and the command line."""

from nra_writer import telemetry

telemetry.turn_off()
