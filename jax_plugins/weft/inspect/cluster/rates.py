"""For `--watch`: what each process has done since the last report, by the second."""

import collections
from collections.abc import Mapping
from typing import Any

_OF_LINKS = ("bytes_sent", "bytes_received")


def _totals(report: Mapping[str, Any]) -> dict[tuple[int, int, int], collections.Counter[str]]:
    """Those of one process can be compared only within one of its epochs."""
    totals, by_device = {}, {}
    for each in report["processes"]:
        if each["collective_count"] is not None:
            total = collections.Counter(collectives=each["collective_count"])
            totals[each["index"], each["incarnation"], each["epoch"]] = total
            by_device.update(dict.fromkeys(each["devices"], total))
    for link in report["links"]:
        by_device[link["device"]].update({name: link[name] for name in _OF_LINKS})
    return totals


def between(
    earlier: Mapping[str, Any], later: Mapping[str, Any], seconds: float
) -> list[dict[str, Any]]:
    before = _totals(earlier)
    return [
        {
            "process": key[0],
            **{
                f"{name}_per_second": (total[name] - before[key][name]) / seconds
                for name in ("collectives", *_OF_LINKS)
            },
        }
        for key, total in _totals(later).items()
        if key in before
    ]
