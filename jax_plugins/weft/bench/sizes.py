"""Sizes in bytes, as people type and read them."""

import re
from decimal import Decimal

ELEMENT = 4
# XLA counts some arrays' elements in 32 bits.
LARGEST = 4 << 30
_UNITS = {"": 1, "K": 1 << 10, "M": 1 << 20, "G": 1 << 30, "T": 1 << 40}
_SIZE = re.compile(r"(\d{1,20}(?:\.\d{1,20})?|\.\d{1,20})\s*(?:([KMGT])I?)?(?:B|BYTES?)?", re.ASCII)
_THOUSANDS = re.compile(r"(?<![\d.])\d{1,3}(?:[,\s]\d{3})+(?!\d)")


def parse(text: str) -> int:
    """As in nccl-tests, every unit is a power of 1024. Raises ValueError."""
    text = text.strip()
    match = _SIZE.fullmatch(text.upper())
    if not match or ("." in match[1] and not match[2]):
        raise ValueError(f"{text!r} is not a size. Write it as 8, 64K, 1.5MiB or '1 GB'.")
    size = int(Decimal(match[1]) * _UNITS[match[2] or ""])
    if not ELEMENT <= size <= LARGEST:
        raise ValueError(
            f"{text!r} is too {'small' if size < ELEMENT else 'large'}. Give a size from "
            f"{show(ELEMENT)}, which is one f32, to {show(LARGEST)}."
        )
    return size


def parse_list(text: str) -> list[int]:
    """With commas or spaces between them. Raises ValueError."""
    if match := _THOUSANDS.search(text):
        groups = re.findall(r"\d+", match[0])
        raise ValueError(
            f"{match[0]!r} could be one number or several. Write {''.join(groups)} for one, or "
            f"{'B,'.join(groups)} for several."
        )
    items = re.split(r"\s*[,;]\s*|\s+(?=[\d.])", text.strip().strip(","))
    return [parse(each) for each in items]


def steps(least: int, most: int, factor: int) -> list[int]:
    """Both ends are among them."""
    sizes = [least]
    while sizes[-1] < most:
        sizes.append(min(sizes[-1] * factor, most))
    return sizes


def show(size: int) -> str:
    """Exactly, and so that it can be typed back: "64 KiB" or "65532 B"."""
    for unit in "GMK":
        if size % _UNITS[unit] == 0:
            return f"{size // _UNITS[unit]} {unit}iB"
    return f"{size} B"
