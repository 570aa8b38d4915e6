"""Client options from the command line."""

import json

OptionValue = str | int | float | bool | list[int]


def parse_option(text: str) -> tuple[str, OptionValue]:
    """Splits `key=value`. The value is JSON where it reads as JSON, and otherwise a string."""
    key, equals, value = (part.strip() for part in text.partition("="))
    if not key or not equals:
        raise ValueError(f"{text!r} is not KEY=VALUE. Write, for example, device_count=2.")
    try:
        typed = json.loads(value.lower() if value.lower() in ("true", "false") else value)
    except json.JSONDecodeError:
        return key, value
    check_option(key, typed)
    return key, typed


def check_option(key: str, value: object) -> None:
    """Raises ValueError unless the C API can carry `value`."""
    if isinstance(value, str | float | bool):
        return
    items = value if isinstance(value, list | tuple) else [value]
    if not all(type(item) is int and -(2**63) <= item < 2**63 for item in items):
        raise ValueError(
            f"option {key} can't be {value!r}. Give a string, a bool, a float, a 64-bit integer "
            "or a list of such integers."
        )
