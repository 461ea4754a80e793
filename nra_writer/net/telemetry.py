"""Turns off the telemetry of dependencies. Most of them read these variables when they are first imported."""

import os
from collections.abc import Callable, Mapping

from nra_reader.threads import ProcessSetting

_OFF = {
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
}


def set_variables(variables: Mapping[str, str]) -> Callable[[], None]:
    """Set these environment variables, and return the function that puts them back as they were."""
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)

    def restore() -> None:
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(before)

    return restore


def turn_off() -> Callable[[], None]:
    """Turn telemetry off, and return the function that undoes that. In a caller's process, use `with off` instead."""
    return set_variables(_OFF)


off = ProcessSetting(turn_off)
