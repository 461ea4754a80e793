"""This module simulates machines that share nothing. Each has a network namespace, a link and a folder of its own.

It needs root, `ip`, `tc` and `unshare`. Nothing here has a route to any other network.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

_INSIDE = "NRA_BENCH_INSIDE"
_NETWORK = "10.77.0"


def enter_own_network(module: str) -> None:
    """Run this program again in new namespaces, and set up the bridge that joins the hosts.

    The namespaces end with the program, and all of its processes end with them.
    """
    if _INSIDE not in os.environ:
        unshare_command = ["unshare", "--net", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]
        this_program = [sys.executable, "-m", module, *sys.argv[1:]]
        os.execvpe("unshare", [*unshare_command, *this_program], os.environ | {_INSIDE: "1"})
    Path("/run/netns").mkdir(exist_ok=True)
    for line in (
        "mount -t tmpfs none /run/netns",
        "ip link set lo up",
        "ip link add switch type bridge",
        f"ip address add {_NETWORK}.254/24 dev switch",
        "ip link set switch up",
    ):
        _run(line)


class Host:
    """A Host is one simulated machine. It sees its own folder at `top`, which hides the other hosts' folders."""

    def __init__(self, name: str, number: int, top: Path) -> None:
        self.name = name
        self.address = f"{_NETWORK}.{number}"
        self.home = top
        self.folder = top / name
        self.log = top.with_name(f"{name}.log")
        self.folder.mkdir(parents=True)
        for line in (
            f"ip netns add {name}",
            f"ip link add {name} type veth peer name eth0 netns {name}",
            f"ip link set {name} master switch up",
            f"ip -n {name} address add {self.address}/24 dev eth0",
            f"ip -n {name} link set eth0 up",
            f"ip -n {name} link set lo up",
        ):
            _run(line)

    def limit(self, mbit: float) -> None:
        """Limit the host's link to `mbit` Mbit/s in each direction. A limit of 0 leaves the link as it is."""
        if not mbit:
            return
        for link in (f"qdisc add dev {self.name}", f"-n {self.name} qdisc add dev eth0"):
            _run(f"tc {link} root tbf rate {mbit}mbit burst 128kb latency 300ms")

    def start(self, *command: object, env: dict[str, str], stdout: int | None = None) -> subprocess.Popen[bytes]:
        """Start a command on this host, in a process group of its own. Its output goes to the log by default."""
        private = ["sh", "-c", 'mount --bind "$0" "$HOME" && cd "$HOME" && exec "$@"', self.folder]
        places = {"HOME": str(self.home), "TMPDIR": str(self.home), "XDG_CACHE_HOME": str(self.home / "cache")}
        with self.log.open("ab") as log:
            words = list(map(str, ["ip", "netns", "exec", self.name, *private, *command]))
            return subprocess.Popen(words, env=env | places, stdout=stdout or log, stderr=log, start_new_session=True)

    def traffic(self) -> int:
        """Return the bytes that have crossed the host's link so far, in both directions."""
        (link,) = json.loads(_run(f"ip -json -statistics link show {self.name}"))
        return int(link["stats64"]["rx"]["bytes"] + link["stats64"]["tx"]["bytes"])


def _run(line: str) -> str:
    return subprocess.run(line.split(), check=True, stdout=subprocess.PIPE, text=True).stdout
