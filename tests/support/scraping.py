"""Reads WEFT_METRICS over HTTP, with Prometheus's own parser."""

import subprocess
import sys

from prometheus_client.parser import text_string_to_metric_families

FETCH = """
import sys, urllib.request as r
sys.stdout.buffer.write(r.build_opener(r.ProxyHandler({})).open(sys.argv[1], timeout=30).read())
"""


def scrape(port, host=None):
    """A function that sums the samples of a name that have the given labels."""
    fetch = [sys.executable, "-c", FETCH, f"http://127.0.0.1:{port}/metrics"]
    text = subprocess.check_output([*(host.prefix if host else []), *fetch], text=True)
    samples = [s for family in text_string_to_metric_families(text) for s in family.samples]

    def total(name, **labels):
        wanted = {key: str(value) for key, value in labels.items()}.items()
        found = [
            s.value for s in samples if s.name == f"weft_{name}" and wanted <= s.labels.items()
        ]
        assert found, text
        return sum(found)

    return total
