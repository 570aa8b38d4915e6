"""Gets a program's host callbacks past the C API, which has no place for them.

They wait in a table here, and their key travels in the compile options.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

from jax._src.lib import xla_client

Callback = Callable[..., Any]

_OPTION = "weft_host_callbacks"
_keys = itertools.count()
_waiting: dict[str, Sequence[Callback]] = {}


def _intercept(name: str) -> None:
    original = getattr(xla_client.Client, name)

    def call(client: Any, program: Any, *args: Any, **kwargs: Any) -> Any:
        names = ("executable_devices", "compile_options", "host_callbacks")
        given = dict(zip(names, args, strict=False), **kwargs)
        if client.platform != "weft" or not given.get("host_callbacks"):
            return original(client, program, *args, **kwargs)
        key = f"call {next(_keys)}"
        options = given.get("compile_options") or xla_client.CompileOptions()
        options = xla_client.CompileOptions.ParseFromString(options.SerializeAsString())
        options.env_option_overrides = [*options.env_option_overrides, (_OPTION, key)]
        _waiting[key] = given["host_callbacks"]
        try:
            return original(client, program, given["executable_devices"], options)
        finally:
            del _waiting[key]

    setattr(xla_client.Client, name, call)


@functools.cache
def install() -> None:
    _intercept("compile_and_load")
    _intercept("deserialize_executable")


def take(serialized_options: bytes) -> tuple[bytes, Sequence[Callback]]:
    """The options without the key, and the callbacks that it stood for."""
    if _OPTION.encode() not in serialized_options:
        return serialized_options, ()
    options = xla_client.CompileOptions.ParseFromString(serialized_options)
    overrides = dict(options.env_option_overrides)
    callbacks = _waiting[str(overrides.pop(_OPTION))]
    options.env_option_overrides = list(overrides.items())
    return options.SerializeAsString(), callbacks
