"""A loaded plugin's function table. Every call is announced in the journal before it is made."""

import ctypes
from typing import Any

from jax_plugins.weft.inspect.plugin import abi
from jax_plugins.weft.inspect.plugin.calls import CALLS
from jax_plugins.weft.inspect.plugin.journal import Journal, ProbeError

_Function = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)


class CallError(ProbeError):
    """A call that failed or couldn't be made. `code` is a status code's name, or MISSING."""

    def __init__(self, sentence: str, code: str) -> None:
        super().__init__(sentence)
        self.code = code


class Api:
    def __init__(self, address: int, journal: Journal) -> None:
        self.journal = journal
        layout = abi.layout("Api")
        self._table = layout.from_address(address)
        self.version: tuple[int, int] = (self._table.major, self._table.minor)
        start = address + layout.functions.offset
        size = max(0, self._table.struct_size - layout.functions.offset)
        self.size: int = size // ctypes.sizeof(ctypes.c_void_p)
        functions = abi.read_array(ctypes.c_void_p, start, min(self.size, len(CALLS)))
        self._functions = dict(zip(CALLS, functions, strict=False))

    def missing(self) -> dict[str, str]:
        """The calls that are `null`, and those that are `absent` because the table ends early."""
        return {
            name: "null" if name in self._functions else "absent"
            for name in CALLS
            if not self._functions.get(name)
        }

    def extensions(self) -> list[str]:
        names: dict[int, str] = {}
        address = self._table.extensions
        while address:
            if address in names:
                raise ProbeError("The list of extensions is a loop. End it with a null `next`.")
            extension = abi.Extension.from_address(address)
            names[address] = abi.EXTENSIONS.get(extension.type, f"type {extension.type}")
            address = extension.next
        return list(names.values())

    def call(self, name: str, of: int | None = None, /, **fields: Any) -> Any:
        """Calls PJRT_<name> on the object `of`, and returns the filled-in arguments."""
        arguments = abi.padded(name, **fields, **({"of": of} if of else {}))
        error = self._invoke(name, arguments)
        if not error:
            self.journal.write("call", name, "ok", None)
            return arguments
        code, message = self.take_error(error)
        status = "unimplemented" if code == "UNIMPLEMENTED" else "error"
        self.journal.write("call", name, status, f"{code}: {message}")
        raise CallError(f"PJRT_{name} failed with {code}: {message}", code)

    def handle(self, name: str, of: int | None, field: str = "value", /, **fields: Any) -> int:
        """Calls a function that must answer with an object."""
        return require(getattr(self.call(name, of, **fields), field), name)

    def text(self, name: str, of: int) -> str:
        answer = self.call(name, of)
        return abi.read_text(answer.text, answer.size)

    def handles(self, name: str, of: int) -> list[int]:
        answer = self.call(name, of)
        items = abi.read_array(ctypes.c_void_p, answer.items, answer.count)
        return [require(item, name) for item in items]

    def take_error(self, error: int) -> tuple[str, str]:
        """Destroys an error, and returns its code's name and its message."""
        text = abi.padded("Error_Message", of=error)
        code = abi.padded("Error_GetCode", of=error)
        self._invoke("Error_Message", text)
        self._invoke("Error_GetCode", code)
        message = abi.read_text(text.text, text.size).strip()
        self._invoke("Error_Destroy", abi.padded("Error_Destroy", of=error))
        for name in ("Error_Message", "Error_GetCode", "Error_Destroy"):
            self.journal.write("call", name, "ok", None)
        return abi.ERROR_CODES.get(code.value, f"code {code.value}"), message

    def _invoke(self, name: str, arguments: Any) -> int | None:
        function = self._functions.get(name)
        if not function:
            why = "a null pointer" if name in self._functions else "not in the function table"
            raise CallError(f"PJRT_{name} is {why}.", "MISSING")
        with self.journal.inside(f"PJRT_{name}"):
            return _Function(function)(ctypes.addressof(arguments))


def require(handle: int | None, call: str) -> int:
    if not handle:
        raise ProbeError(f"PJRT_{call} reported success but gave a null pointer.")
    return handle
