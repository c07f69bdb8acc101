"""Keeping Unity's calls to `localhost` away from an HTTP proxy.

Unity's gRPC library sends them to a proxy unless `no_proxy`, in lower case, lists `localhost`. It
knows no wildcard, and does not trim spaces.
"""

import os
from collections.abc import Mapping

_PROXY_VARIABLES = ("grpc_proxy", "https_proxy", "http_proxy")


def bypass_for_localhost(environ: Mapping[str, str]) -> dict[str, str]:
    """Return the environment variables for a launched player.

    Args:
        environ: The user's.
    """
    # Other libraries read NO_PROXY only while there is no no_proxy, so its hosts are carried over.
    hosts = environ.get("no_proxy") or environ.get("NO_PROXY")
    name = "NO_PROXY" if os.name == "nt" else "no_proxy"  # Windows ignores the case of a name.
    return {**environ, name: f"{hosts},localhost" if hosts else "localhost"}


def advice_for_editor(environ: Mapping[str, str]) -> str:
    """Return a sentence for a player that the user starts, or nothing if no proxy is set.

    Args:
        environ: The user's environment variables, which that player most likely has too.
    """
    for name, value in environ.items():
        if value and name.lower() in _PROXY_VARIABLES:
            return (
                f" {name} is set, so Unity will call that proxy instead, unless it was started "
                "with localhost in the lower-case variable no_proxy."
            )
    return ""
