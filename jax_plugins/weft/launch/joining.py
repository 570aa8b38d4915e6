"""How a host other than host 0 finds the leader and joins the job."""

import asyncio
import contextlib
import functools
import socket

from jax_plugins.weft.launch import tls
from jax_plugins.weft.launch.attempt import Attempt
from jax_plugins.weft.launch.console import Console
from jax_plugins.weft.launch.job import JobSpec, LaunchError, name_hosts
from jax_plugins.weft.launch.link import Link, Message
from jax_plugins.weft.launch.network import describe
from jax_plugins.weft.launch.rendezvous import LeaderInfo, Rendezvous
from weft_coordinator.address import HostPort
from weft_coordinator.tls import explain, find_mismatch

RETRY_SECONDS = 0.2
_STAGGER_SECONDS = 0.1
_ANSWER_SECONDS = 3
_REFUSED_SECONDS = 2


class IndexTaken(LaunchError):
    """Another launcher is in the job with this host's index."""


class NeverCame(LaunchError):
    """--timeout has passed with hosts missing."""


class Mismatch(ConnectionError):
    """What answers has another WEFT_TLS, or with TLS another WEFT_TOKEN."""


async def find_leader(info: LeaderInfo, job: JobSpec) -> tuple[Link, Message]:
    """Returns a link to the leader and its `hello`, or raises OSError.

    Some addresses lead nowhere, or to another machine on each host (172.17.0.1), so all are
    tried, each a little after the one before, and the first to answer as the leader wins.
    """

    async def call(endpoint: HostPort, delay: float) -> tuple[Link, Message]:
        await asyncio.sleep(delay)
        link = None
        try:
            async with asyncio.timeout(_ANSWER_SECONDS):
                link = await Link.connect(endpoint, context)
                opened.append(link)
                hello = await link.receive()
        except OSError as error:
            mismatch = explain(error, job.tls)
            if link and not job.tls and isinstance(error, TimeoutError):
                # A leader that has TLS waits to be spoken to.
                mismatch = await asyncio.to_thread(find_mismatch, str(endpoint), "", False)
            if mismatch:
                raise Mismatch(f"host 0 ({endpoint.host}) {mismatch}") from None
            raise
        if hello["kind"] != "hello" or info.job_id not in ("", hello.get("job")):
            raise ConnectionError("another job answered")
        return link, hello

    async def resolve(endpoint: HostPort) -> list[HostPort]:
        found = await asyncio.get_running_loop().getaddrinfo(*endpoint, type=socket.SOCK_STREAM)
        return [HostPort(str(entry[4][0]), endpoint.port) for entry in found]

    endpoints = [each for endpoint in info.endpoints for each in await resolve(endpoint)]
    context = tls.context(job.token, server=False) if job.tls else None
    opened: list[Link] = []
    calls = [asyncio.create_task(call(e, i * _STAGGER_SECONDS)) for i, e in enumerate(endpoints)]
    problems: dict[str, None] = {}
    mismatches: list[Mismatch] = []
    try:
        for finished in asyncio.as_completed(calls):
            try:
                link, hello = await finished
            except Mismatch as error:
                mismatches.append(error)
            except OSError as error:
                problems[describe(error)] = None
            else:
                opened.remove(link)
                return link, hello
    finally:
        for task in calls:
            task.cancel()
        await asyncio.gather(*calls, return_exceptions=True)
        for link in opened:
            link.close()
    if mismatches:
        raise mismatches[0]
    raise ConnectionError(f"tried {', '.join(map(str, endpoints))}: {', '.join(problems)}")


async def _relink(link: Link, info: LeaderInfo, job: JobSpec) -> None:
    """Calls until the leader has answered, or another has."""
    while True:
        with contextlib.suppress(OSError):
            fresh, hello = await find_leader(info, job)
            with contextlib.closing(fresh):
                if hello.get("job") != link.job_id:
                    return
                fresh.give_up_after(job.max_silence)
                await fresh.answer(hello, job.token + info.secret)
                fresh.send("relink", link=link.id, received=link.received)
                if (reply := await fresh.receive())["kind"] == "relinked":
                    link.take_over(fresh, reply.get("received"))
                return
        await asyncio.sleep(RETRY_SECONDS)


async def join(
    job: JobSpec, rendezvous: Rendezvous, next_attempt: int = 0, running: Attempt | None = None
) -> Link:
    """Returns the link to the leader once it has admitted this host."""
    missing, advice = [0], "Check that it was started and can be reached."
    try:
        async with asyncio.timeout(job.timeout):
            while True:
                link = None
                try:
                    info = rendezvous.read()
                    link, hello = await find_leader(info, job)
                    link.give_up_after(job.max_silence)
                    await link.answer(hello, job.token + info.secret)
                    link.mend = functools.partial(_relink, link, info, job)
                    link.send(
                        "join",
                        index=job.host_index,
                        name=socket.gethostname(),
                        terms=job.terms,
                        next_attempt=next_attempt,
                        running=running and running.encode(),
                    )
                    while (message := await link.receive())["kind"] == "waiting":
                        missing, advice = message["missing"], MISSING_ADVICE
                    if message["kind"] == "refused":
                        refusal = IndexTaken if message.get("taken") else LaunchError
                        raise refusal(message["reason"])
                    joined, link = link, None
                    return joined
                except Mismatch as error:
                    raise LaunchError(str(error)) from None
                except OSError as error:
                    missing = [0]
                    advice = f"Check that it was started and can be reached ({describe(error)})."
                finally:
                    if link:
                        link.close()
                await asyncio.sleep(RETRY_SECONDS)
    except TimeoutError:
        raise never_came(job, rendezvous, missing, advice) from None


async def rejoin(job: JobSpec, rendezvous: Rendezvous, running: Attempt, console: Console) -> Link:
    """Joins for as long as it takes. A host 0 that was started wrongly must not end the job."""
    said = ""
    while True:
        try:
            return await join(job, rendezvous, running.number + 1, running)
        except IndexTaken:
            raise
        except NeverCame:
            pass
        except LaunchError as error:
            if said != str(error):
                console.say(said := str(error))
            await asyncio.sleep(_REFUSED_SECONDS)


MISSING_ADVICE = "See their logs, or raise --timeout if they are slow to start."


def never_came(
    job: JobSpec, rendezvous: Rendezvous, missing: list[int], advice: str
) -> LaunchError:
    who = name_hosts(missing)
    return NeverCame(f"{who} did not come to {rendezvous} within {job.timeout:g} s. {advice}")
