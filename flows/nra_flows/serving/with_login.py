"""Starts Compose's server with a password: `python -m nra_flows.serving.with_login FOLDER COMMAND...`.

The password is PREFECT_API_AUTH_STRING, or else one that is made once and kept in the folder. The folder also gets a
Prefect profile that holds it, and the other containers log in with that.
"""

import json
import os
import sys
from pathlib import Path

from nra_flows.runtime.login import kept_password
from nra_reader.files import write_whole


def main(folder: str, *command: str) -> None:
    """Write a Prefect profile with the password into `folder`, then become `command`, with that password set."""
    password = os.environ.get("PREFECT_API_AUTH_STRING") or kept_password(Path(folder, "password"))
    # TOML quotes a string as JSON does.
    setting = f"PREFECT_API_AUTH_STRING = {json.dumps(password, ensure_ascii=False)}"
    profile = f'active = "compose"\n\n[profiles.compose]\n{setting}\n'
    write_whole(Path(folder, "profiles.toml"), profile.encode(), private=True)
    os.execvpe(command[0], command, {**os.environ, "PREFECT_SERVER_API_AUTH_STRING": password})


if __name__ == "__main__":
    main(*sys.argv[1:])
