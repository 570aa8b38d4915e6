"""weft: a PJRT plugin that makes any device multi-host in JAX.

Importing this package loads neither JAX nor the native library.
"""

import os
import pkgutil
from typing import TYPE_CHECKING, Any

# Run in a checkout, Python finds these sources ahead of the installed package, which alone has the
# library and the generated modules.
__path__ = sorted(
    pkgutil.extend_path(__path__, __name__),
    key=lambda folder: not os.path.exists(f"{folder}/compat/xla_pb2.py"),
)

from jax_plugins.weft.drivers.communicator import Communicator, Group
from jax_plugins.weft.errors import WeftError

if TYPE_CHECKING:
    from jax_plugins.weft.healing import catch_up, prepare_catch_up

__version__ = "0.1.0"
__all__ = [
    "Communicator",
    "Group",
    "WeftError",
    "catch_up",
    "get_include",
    "initialize",
    "prepare_catch_up",
    "status",
]


def __getattr__(name: str) -> Any:
    if name not in ("catch_up", "prepare_catch_up"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from jax_plugins.weft import healing

    return getattr(healing, name)


def get_include() -> str:
    """The folder that holds weft_collectives.h."""
    return os.path.join(os.path.dirname(__file__), "include")


def initialize() -> None:
    """Registers the `weft` platform. JAX calls this when it discovers plugins."""
    from jax_plugins.weft.compat import registration

    registration.register()


def status() -> dict[str, Any]:
    """This process's links, with their bytes and waits, and its latest collectives."""
    import jax

    [device, *_] = jax.devices("weft")

    from jax_plugins.weft import settings
    from jax_plugins.weft.compat import backends
    from jax_plugins.weft.job import backend, lifecycle

    if not backends.is_weft(device.client):  # It has left one device to stock JAX.
        return backend.lone_node(1, settings.read().timeout).status()
    return lifecycle.backends[-1].status()
