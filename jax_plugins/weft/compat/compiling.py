"""Gets past the C API what it has no place for: a program's host callbacks, and the settings and
the line of the thread that asked for it to be compiled.

The callbacks wait in a table here, and their key travels in the compile options.
"""

import contextlib
import functools
import inspect
import itertools
import os
import re
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax._src import config
from jax._src.lib import xla_client

from jax_plugins.weft import _native
from jax_plugins.weft.compat import backends, donation, partitioner, patches

Callback = Callable[..., Any]

INSTALLED = re.compile(r"/(site-packages|dist-packages|jax_plugins/weft)/|^<frozen ")
_NOT_THE_USERS = tuple(os.path.dirname(each.__file__ or "") + "/" for each in (jax, os))
_OPTION = "weft_host_callbacks"
_keys = itertools.count()
_waiting: dict[str, Sequence[Callback]] = {}
_lines: dict[str, str] = {}
# Those that the main thread has set for itself. It has another thread compile for it.
_main_settings: list[tuple[Any, Any]] = []
_pid = 0


@contextlib.contextmanager
def _sharing_settings() -> Iterator[None]:
    global _main_settings
    if threading.get_ident() != threading.main_thread().ident:
        yield
        return
    states = [each for each in config.config._value_holders.values() if hasattr(each, "get_local")]
    own = [(each, each.get_local()) for each in states]
    before = _main_settings
    _main_settings = [(each, value) for each, value in own if value is not config.config_ext.unset]
    try:
        yield
    finally:
        _main_settings = before


@contextlib.contextmanager
def callers_settings() -> Iterator[None]:
    """For a user's partitioning rule, which is traced while its program is compiled."""
    settings = _main_settings if _native.stands_in_for_main_thread() else []
    before = [(state, state.swap_local(value)) for state, value in settings]
    try:
        yield
    finally:
        for state, value in before:
            state.set_local(value)


def callers_line() -> str:
    """The user's line that asked for this program, or nothing if several lines are asking."""
    lines = set(_lines.copy().values())
    return lines.pop() if len(lines) == 1 else ""


def _own_line() -> str:
    for frame, line in traceback.walk_stack(inspect.currentframe()):
        file = frame.f_code.co_filename
        if not INSTALLED.search(file) and not file.startswith(_NOT_THE_USERS):
            return f"{file}:{line}"
    return ""


def _intercept(original: Callable[..., Any]) -> Callable[..., Any]:
    def call(client: Any, program: Any, *args: Any, **kwargs: Any) -> Any:
        if not backends.is_weft(client):
            return original(client, program, *args, **kwargs)
        if os.getpid() != _pid:
            # XLA would wait for threads of the parent, and before weft is called.
            raise jax.errors.JaxRuntimeError(f"weft: cannot compile here. {_native.FORK_ADVICE}")
        names = ("executable_devices", "compile_options", "host_callbacks")
        given = dict(zip(names, args, strict=False), **kwargs)
        key = f"call {next(_keys)}"
        if given.get("host_callbacks"):
            options = given.get("compile_options") or xla_client.CompileOptions()
            options = xla_client.CompileOptions.ParseFromString(options.SerializeAsString())
            options.env_option_overrides = [*options.env_option_overrides, (_OPTION, key)]
            _waiting[key] = given["host_callbacks"]
            args, kwargs = (given["executable_devices"], options), {}
        _lines[key] = _own_line()
        try:
            with (
                _sharing_settings(),
                donation.hidden(program, given.get("executable_devices") or ()),
            ):
                return original(client, program, *args, **kwargs)
        finally:
            _waiting.pop(key, None)
            del _lines[key]

    return call


@functools.cache
def install() -> None:
    global _pid
    _pid = os.getpid()
    patches.wrap("jaxlib.xla_client.Client.compile_and_load", _intercept)
    patches.wrap("jaxlib.xla_client.Client.deserialize_executable", _intercept)
    partitioner.hide_from_other_hooks()


def take_callbacks(serialized_options: bytes) -> tuple[bytes, Sequence[Callback]]:
    """The options without the key, and the callbacks that it stood for."""
    if _OPTION.encode() not in serialized_options:
        return serialized_options, ()
    options = xla_client.CompileOptions.ParseFromString(serialized_options)
    overrides = dict(options.env_option_overrides)
    callbacks = _waiting[str(overrides.pop(_OPTION))]
    options.env_option_overrides = list(overrides.items())
    return options.SerializeAsString(), callbacks
