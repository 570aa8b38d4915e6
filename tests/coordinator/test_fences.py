"""The coordinator's decisions for a recoverable job, and the file that keeps them. No JAX."""

import contextlib
import resource
import signal
import sqlite3
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
from recoverable_jobs import COORDINATOR, Coordinator, until

from weft_coordinator import Client, CoordinatorError, Server
from weft_coordinator import coordinator_pb2 as pb
from weft_coordinator.recovery.state import FORMAT
from weft_coordinator.session import Session


class Process:
    def __init__(self, address, index, size, token="", name="job"):
        self.index, self.size, self.view, self.round, self.why_out = index, size, 0, 0, None
        self.session = Session(address, token, 600, self)
        own = pb.Process(index=index, host=f"node{index}", devices=[{"kind": "cpu"}])
        application = pb.Application(
            name=name, num_processes=size, process=own, nonce=str(id(self)), silence_seconds=600
        )
        self.session.open(application, 60)
        join = pb.JoinRequest(num_processes=size, process=own, timeout_seconds=60)
        self.view = self.session.enlist(join).view.id

    def fence(self, timeout_seconds=60, **fields):
        request = pb.FenceRequest(
            view=self.view, round=self.round, scope=range(self.size), ends_block=True, **fields
        )
        request.timeout_seconds = timeout_seconds
        decision = self.session.fence(request)
        self.view, self.round = decision.view.id, decision.round
        return sorted(decision.view.members), bool(decision.lost or decision.failure)

    def hear(self, *_):
        pass

    warn = hear

    def end(self, why, is_over, has_finished):
        self.why_out = why
        raise SystemExit


pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")


@pytest.fixture
def pool():
    with ThreadPoolExecutor(8) as pool:
        yield pool


@contextlib.contextmanager
def formed(pool, address, size=3):
    processes = list(pool.map(lambda index: Process(address, index, size), range(size)))
    try:
        yield processes
    finally:
        for each in processes:
            each.session.close()


@pytest.fixture
def processes(pool):
    server = Server("127.0.0.1:0")
    with formed(pool, server.address) as processes:
        yield processes
    server.stop(0)


@pytest.mark.parametrize(("prepared", "fails"), [((True, True), False), ((True, False), True)])
def test_a_block_that_a_lost_process_may_have_committed_commits(pool, processes, prepared, fails):
    processes[0].session.leave("crashed.")
    outcomes = pool.map(lambda p, is_it: p.fence(prepared=is_it), processes[1:], prepared)
    assert list(outcomes) == [([1, 2], fails)] * 2


def test_one_that_was_left_behind_commits_and_then_fails_the_next_block_too(pool, processes):
    first, ahead, behind = processes
    ahead.round, behind.round = 8, 7
    first.session.leave("crashed.")
    next_block = pool.submit(ahead.fence)
    assert behind.fence(prepared=True, needs_new_links=True) == ([0, 1, 2], False)
    assert behind.round == 8
    assert behind.fence() == next_block.result() == ([1, 2], True)


def test_the_fewer_are_put_out_when_some_never_come_to_a_fence(pool, processes):
    assert list(pool.map(lambda p: p.fence(0.5), processes[:2])) == [([0, 1], True)] * 2
    assert "kept the others waiting" in until(lambda: processes[2].why_out)


def test_one_that_waits_alone_is_the_one_to_go(processes):
    with pytest.raises(SystemExit):
        processes[0].fence(0.1)
    assert "that most never came to" in processes[0].why_out


def test_a_process_with_another_secret_or_size_is_told_so(pool, processes):
    address = processes[0].session.address
    with pytest.raises(CoordinatorError, match="expects 4 processes"):
        Process(address, 3, 4)
    with Client(address, "another") as client, pytest.raises(CoordinatorError, match="no job"):
        client.describe()


def test_a_decision_and_a_reply_are_the_same_from_the_next_coordinator(pool):
    with Coordinator() as coordinator, formed(pool, coordinator.address, 2) as (first, second):
        increment = pb.StoreRequest(kind=pb.StoreRequest.INCREMENT, increment=1, serial=1)
        assert first.session.store(increment).value == b"1"
        waiting = pool.submit(second.fence, failure="raised.")
        view = first.view
        assert first.fence() == waiting.result() == ([0, 1], True)
        coordinator.kill()
        coordinator.start()
        first.view = view  # As if it had never had the reply.
        assert first.fence() == ([0, 1], True) and first.view == second.view
        assert first.session.store(increment).value == b"1"
        assert coordinator.state.stat().st_mode & 0o077 == 0

        second_one = subprocess.run(
            [COORDINATOR, "--host=127.0.0.1", "--port=0", "--state", coordinator.state],
            capture_output=True,
            text=True,
        )
        assert second_one.returncode == 1 and "another coordinator has" in second_one.stderr


def test_what_cannot_be_recorded_is_not_told(pool, capfd):
    with Coordinator() as coordinator, formed(pool, coordinator.address, 1) as [process]:
        # Python ignores SIGXFSZ, so this is as a full disk.
        resource.prlimit(coordinator.process.pid, resource.RLIMIT_FSIZE, (1 << 19, 1 << 19))
        large = pb.StoreRequest(kind=pb.StoreRequest.SET, key="k", value=bytes(900_000), serial=1)
        stored = pool.submit(process.session.store, large)
        assert coordinator.process.wait(60) == 1 and not stored.done()
        assert "cannot write to" in capfd.readouterr().err
        coordinator.start()
        assert not stored.result().error
        coordinator.process.send_signal(signal.SIGTERM)
        assert coordinator.process.wait(60) == 0
        coordinator.start()
        assert process.session.store(pb.StoreRequest(key="k")).value == large.value


def execute(path, script):
    with contextlib.closing(sqlite3.connect(path)) as database:
        database.executescript(script)


def test_a_file_of_another_kind_is_refused_and_left_as_it_is(tmp_path):
    text, other, newer = (tmp_path / name for name in ("text", "other", "newer"))
    text.write_text("notes\n" * 100)
    execute(other, "CREATE TABLE accounts (name)")
    Server("127.0.0.1:0", state=newer).stop(0)
    execute(newer, f"PRAGMA user_version = {FORMAT + 1}")
    for path, why in [(text, "not a database"), (other, "another program"), (newer, "has format")]:
        before = path.read_bytes()
        with pytest.raises(CoordinatorError, match=why):
            Server("127.0.0.1:0", state=path)
        assert path.read_bytes() == before
    with pytest.raises(CoordinatorError, match="No such file"):
        Server("127.0.0.1:0", state=tmp_path / "absent" / "file")


def test_a_file_of_format_1_opens_whole(tmp_path, request):
    """It has a job of two processes, whose process 0 was replaced, and one stored value."""
    execute(tmp_path / "state", (request.path.parent / "state-format-1.sql").read_text())
    server = Server("127.0.0.1:0", state=tmp_path / "state")
    with Client(server.address, "") as client:
        topology = client.describe()
    session = Session(server.address, "", 60, None)
    session.caller = pb.Caller(job=topology.job, index=0, incarnation=2)
    assert [each.incarnation for each in topology.processes] == [2, 1]
    assert [each.cause for each in topology.losses] == ["crashed."]
    assert session.store(pb.StoreRequest(key="key")).value == b"value"
    decision = session.fence(pb.FenceRequest(scope=[0, 1], timeout_seconds=1))
    assert dict(decision.view.members) == {0: 2, 1: 1}
    server.stop(0)
