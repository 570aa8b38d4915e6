"""A toy vendor's package: a PJRT plugin that works on one host.

This module is the `weft.drivers` entry point. `library_path` is all that weft needs from it.
"""

from pathlib import Path

library_path = Path(__file__).with_name("libtoy.so")
