"""Points Superserve's Python SDK at a Simmer gateway. Written by `simmer env superserve`.

The SDK sends commands, files and tokens to its vendor whatever its base URL is, so two of its
private modules are changed as they are imported. A version that this does not know is refused.
"""

from __future__ import annotations

import os
import sys
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import module_from_spec
from typing import Any

OLDEST, TOO_NEW = (0, 7, 3), (0, 12)
NOT_PRELOADED = "http://simmer-preload-is-missing.invalid"
GATEWAY = os.environ.get("SIMMER_URL", "").rstrip("/")
DOMAIN = os.environ.get("SIMMER_PREVIEW_DOMAIN", "")


def refuse(why: str) -> ImportError:
    return ImportError(f"Simmer cannot keep this Superserve SDK's calls from its vendor: {why}")


def require(module: Any, *names: str) -> None:
    for name in names:
        if not hasattr(module, name):
            raise refuse(f"{module.__name__} has no {name}")


def check_version(package: str) -> None:
    import re
    from importlib.metadata import distributions

    found = distributions(name="superserve", path=[os.path.dirname(package)])
    version = next((distribution.version for distribution in found), "unknown")
    if not OLDEST <= tuple(map(int, re.findall(r"\d+", version)[:3])) < TOO_NEW:
        raise refuse(f"its version is {version}, and only 0.7.3 to 0.11 are known")


def redirect_http(config: Any) -> None:
    require(config, "resolve_config", "ResolvedConfig", "data_plane_target", "DataPlaneTarget")
    resolve = config.resolve_config

    def resolve_config(api_key: str | None = None, base_url: str | None = None) -> Any:
        asked = resolve(api_key, base_url or GATEWAY)
        if asked.base_url.rstrip("/") not in (GATEWAY, NOT_PRELOADED):
            raise ValueError(f"base_url is {base_url!r}, but `simmer env` chose {GATEWAY}")
        return config.ResolvedConfig(api_key=asked.api_key, base_url=GATEWAY, sandbox_host=DOMAIN)

    def data_plane_target(sandbox_id: str, sandbox_host: str) -> Any:
        return config.DataPlaneTarget(url=GATEWAY, headers={"X-Superserve-Sandbox-Id": sandbox_id})

    config.resolve_config, config.data_plane_target = resolve_config, data_plane_target
    if hasattr(config, "preview_url"):
        secure, scheme = config.preview_url, GATEWAY.partition(":")[0]
        config.preview_url = lambda *given, **named: (
            scheme + secure(*given, **named)[len("https") :]
        )


def redirect_websocket(session: Any) -> None:
    require(session, "_dial")
    dial = session._dial

    def dial_gateway(websockets: Any, uri: str, *rest: Any, **named: Any) -> Any:
        sandbox_id = uri.partition("://boxd-")[2].partition(".")[0]
        uri = f"ws{GATEWAY[len('http') :]}/sandboxes/{sandbox_id}/exec/connect"
        return dial(websockets, uri, *rest, **named)

    session._dial = dial_gateway


class Redirector:
    """An import hook, so that programs that do not use the SDK pay nothing."""

    changes = {
        "superserve._config": redirect_http,
        "superserve.command_session": redirect_websocket,
    }

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        spec: Any = None
        if name == "superserve" or name in self.changes:
            others = (finder for finder in sys.meta_path if finder is not self)
            spec = next(filter(None, (finder.find_spec(name, path) for finder in others)), None)
        if spec and name == "superserve":
            check_version(os.path.dirname(spec.origin or ""))
        if not spec or name == "superserve":
            return None
        load = spec.loader.exec_module

        def load_and_change(module: Any) -> None:
            load(module)
            self.changes[name](module)

        spec.loader.exec_module = load_and_change
        return spec  # type: ignore[no-any-return]


def run_hidden_sitecustomize() -> None:
    """Runs the user's own, which this file comes before."""
    here = os.path.dirname(os.path.realpath(__file__))
    others = [folder for folder in sys.path if os.path.realpath(folder) != here]
    spec = PathFinder.find_spec("sitecustomize", others)
    if spec and spec.loader:
        module = sys.modules["sitecustomize"] = module_from_spec(spec)
        spec.loader.exec_module(module)


if GATEWAY and DOMAIN and os.environ.get("SUPERSERVE_BASE_URL") == NOT_PRELOADED:
    sys.meta_path.insert(0, Redirector())
run_hidden_sitecustomize()
