"""weft's place in JAX's table of backends."""

import dataclasses
import types
from collections.abc import Callable
from typing import Any

from jax._src import config, hardware_utils, xla_bridge

from jax_plugins.weft.compat import patches

Client = Any

_BACKENDS = "jax._src.xla_bridge._backends"
factories = patches.find("jax._src.xla_bridge._backend_factories")


class Opened(dict[str, Client]):
    """JAX's open backends. "weft" finds weft's, though it is under another name or yet to open."""

    weft: Client = None
    open_late: Callable[[], Client] | None = None

    def __setitem__(self, name: str, client: Client) -> None:
        if name == "weft":
            name = platform_of(client)
        super().__setitem__(name, client)

    def get(self, name: str, default: Client = None) -> Client:
        if name != "weft":
            return super().get(name, default)
        if self.weft is None and self.open_late:
            with xla_bridge._backend_lock:
                if self.weft is None:
                    self[name] = self.weft = self.open_late()
        return default if self.weft is None else self.weft


def opened() -> Opened:
    """`clear_backends` puts a plain, empty table in its place."""
    if not isinstance(patches.find(_BACKENDS), Opened):
        patches.wrap(_BACKENDS, Opened)
    return patches.find(_BACKENDS)


def platform_of(client: Client) -> str:
    """The client's name in JAX's tables: "cuda" where `platform` says "gpu"."""
    return getattr(client, "_raw_platform", client.platform)


def add_weft(factory: Callable[[], Client], priority: int, fail_quietly: Any) -> None:
    """JAX will open it before the others.

    So it is weft that names a process that never comes, and a failure to join can't leave `cpu`
    behind as the default for a program that catches the error.
    """
    xla_bridge.register_backend_factory(
        "weft", factory, priority=priority, fail_quietly=fail_quietly
    )
    for other in [key for key in factories if key != "weft"]:
        factories[other] = factories.pop(other)


def intercept_opening(replacement: Callable[[Callable[[str], Client], str], Client]) -> None:
    """Has JAX call `replacement(original, platform)` to open each backend."""

    def wrap(original: Callable[..., Client]) -> Callable[..., Client]:
        def open_backend(platform: str, *args: Any, **kwargs: Any) -> Client:
            return replacement(lambda name: original(name, *args, **kwargs), platform)

        return open_backend

    patches.wrap("jax._src.xla_bridge._init_backend", wrap)


def _opens(name: str) -> bool:
    """Tries a backend ahead of its turn, which then has the same outcome."""
    entry = factories[name]
    client, failure = None, None
    try:
        client = entry.factory()
    except Exception as error:
        failure = error

    def replay() -> Client:
        factories[name] = entry
        if failure:
            raise failure
        return client

    factories[name] = dataclasses.replace(entry, factory=replay)
    return client is not None and client.device_count() > 0


def _above(priority: int) -> dict[str, Any]:
    return {
        name: entry
        for name, entry in factories.items()
        if entry.priority > priority and (name != "cuda" or hardware_utils.has_visible_nvidia_gpu())
    }


def has_backend_above(priority: int) -> bool:
    """Whether a backend of a higher priority will open, or will fail the program if it can't."""
    above = _above(priority)
    return any(not entry.fail_quietly for entry in above.values()) or any(map(_opens, above))


def may_have_backend_above(priority: int) -> bool:
    """The same without trying any. JAX lists a TPU everywhere."""
    has_tpu = hardware_utils.num_available_tpu_chips_and_device_id()[0] > 0
    return any(name != "tpu" or has_tpu for name in _above(priority))


def keep_open() -> None:
    """JAX drops its backends at exit. A later exit handler gets these again, not a new job."""
    unset = types.SimpleNamespace(value=False)
    is_counting = getattr(config, "debug_leaked_clients_on_clear_backends", unset).value
    backends = opened()
    if backends.weft is not None and not is_counting:
        for name, client in {**backends, "weft": backends.weft}.items():
            if name in factories:
                factories[name].factory = lambda client=client: client
