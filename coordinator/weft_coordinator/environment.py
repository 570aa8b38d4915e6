"""Reading `WEFT_*` variables as people type them, for a job and for its coordinator alike."""

import os
from collections.abc import Mapping


def given(environment: Mapping[str, str] = os.environ) -> dict[str, str]:
    """The WEFT_* variables that have a value, by upper-case name."""
    return {
        name.upper(): value.strip()
        for name, value in sorted(environment.items(), reverse=True)
        if name.upper().startswith("WEFT_") and value.strip()
    }


def switch(text: str) -> bool:
    """Raises ValueError unless it means on or off."""
    words = "off", "on", "0", "1", "false", "true", "no", "yes"
    return words.index(text.lower()) % 2 == 1
