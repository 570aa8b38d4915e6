"""`pjrt_inspect host` on real verbs. guest.sh says what adapters the machine has."""

import subprocess
import sys

import pytest
from softroce import ADDRESS, Machine, why_unavailable

pytestmark = pytest.mark.rdma

# JAX takes a minute to import in the guest, and only the versions need it.
PROGRAM = """
from jax_plugins.weft.inspect import cli
from jax_plugins.weft.inspect.host import report
report._versions = lambda findings: {}
cli.main(["host"])
"""


def test_each_port_is_listed_with_wefts_choice(tmp_path):
    if reason := why_unavailable():
        pytest.skip(reason)
    command = [sys.executable, "-c", PROGRAM]
    # The guest can't save compiled Python.
    subprocess.run(command, capture_output=True)
    with Machine(tmp_path) as machine:
        done = machine.run(command, {"WEFT_INTERFACE": f"{ADDRESS}/32", "COLUMNS": "200"})
    print(done.stdout)
    assert done.returncode == 0
    rows = {line.split()[0]: line for line in done.stdout.splitlines() if line.strip()}
    assert "no: is down" in rows["rxe0:1"]
    assert "no: has no routable RoCE v2 GID" in rows["rxe1:1"]
    assert "active" in rows["rxe2:1"] and "yes" in rows["rxe2:1"]
    assert "partitions 0xffff" in done.stdout
    assert f"3: ::ffff:{ADDRESS} (RoCE v2)" in done.stdout
    assert "rxe2:1:3 (it has this process's address)" in done.stdout
