"""Makes `prefect deployment run build-food101` work as typed. Prefect calls this while it is being imported."""

import re
import sys
from pathlib import Path

from prefect.plugins import HookContext, SetupResult, register_hook
from prefect.settings import get_current_settings

from nra_flows.runtime.login import running_login

_OUR_DEPLOYMENT = re.compile(r"(build|release)-[A-Za-z0-9][A-Za-z0-9._-]*|(audit)")
# These options of `prefect deployment run` take no value.
_SWITCHES = ("--watch", "--no-watch")
# These commands start a server or turn to another one, which must not get our password.
_ABOUT_OTHER_SERVERS = frozenset({"server", "cloud", "profile", "profiles"})


def qualified(arguments: list[str]) -> list[str]:
    """Return the arguments of `prefect deployment run NAME`, with NAME as FLOW/NAME if it is a deployment of ours.

    Prefect accepts only the long form. The arguments of any other command are returned unchanged.
    """
    for start in range(len(arguments)):
        if arguments[start : start + 2] in (["deployment", "run"], ["deployments", "run"]):
            break
    else:
        return arguments
    is_option_value = False
    for position, word in enumerate(arguments[start + 2 :], start + 2):
        if is_option_value:
            is_option_value = False
        elif match := _OUR_DEPLOYMENT.fullmatch(word):
            flow_name = match[1] or match[2]
            return [*arguments[:position], f"{flow_name}/{word}", *arguments[position + 1 :]]
        else:
            is_option_value = word.startswith("-") and "=" not in word and word not in _SWITCHES
    return arguments


@register_hook
def setup_environment(*, ctx: HookContext) -> SetupResult | None:
    """Log the `prefect` command in to a running `serve`, and also any program that is set to use that server."""
    if Path(sys.argv[0]).name == "prefect":
        words = sys.argv[3:] if sys.argv[1:2] == ["--profile"] else sys.argv[1:]
        if _ABOUT_OTHER_SERVERS.intersection(words[:1]):
            return None
        sys.argv[1:] = qualified(sys.argv[1:])
    elif not ctx.api_url:
        return None
    login = running_login(get_current_settings().home, ctx.api_url)
    return SetupResult(env=login.variables()) if login else None
