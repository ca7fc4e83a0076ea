"""Waiting for other ranks in short turns, so that Ctrl-C, `net.cancel()` and a time limit can end every wait."""

import math
import secrets
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager
from typing import Any, TypeVar

from demitasse._native import check_interrupt

_Result = TypeVar("_Result")

TURN_SECONDS = 0.1
_STORE_POLL_SECONDS = 0.01

# Gloo and the stores raise plain RuntimeErrors, so only their words tell the cause.
_TIMEOUT_WORDS = ("timed out", "timeout")
_DISCONNECTION_WORDS = ("connection closed", "connection reset", "broken pipe", "read error", "socket closed")


@contextmanager
def explained(work: str, seconds: float) -> Iterator[None]:
    """Says what an error of the transport means, and what to do about it."""
    try:
        yield
    except (RuntimeError, TimeoutError) as error:
        cause = str(error).partition("\n")[0]
        if any(words in cause.lower() for words in _DISCONNECTION_WORDS):
            meaning = "another rank has died, or has closed its connections"
            advice = "start all ranks again from the last checkpoint"
        elif isinstance(error, TimeoutError) or any(words in cause.lower() for words in _TIMEOUT_WORDS):
            meaning = f"another rank has not come within {seconds:g} seconds"
            advice = "timeout_sec, timeout_ms or DEMITASSE_TIMEOUT sets the time to wait"
        else:
            raise RuntimeError(f"{work} failed: {cause}") from error
        raise RuntimeError(f"{work} failed: {meaning}\ncause: {cause}\nhelp: {advice}") from error


def wait_for(future: "Future[Any]", seconds: float = math.inf) -> bool:
    """Returns whether the future has ended in time."""
    deadline = time.monotonic() + seconds
    while not wait([future], TURN_SECONDS).done:
        check_interrupt()
        if time.monotonic() > deadline:
            return False
    return True


def call_on_thread(function: Callable[[], _Result], seconds: float) -> _Result:
    """Calls a function that blocks in PyTorch and cannot be stopped. If the wait ends first, it is left behind."""
    future: Future[_Result] = Future()

    def call() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=call, name="demitasse-connect", daemon=True).start()
    # The extra second lets the function's own time limit end it, with a better message.
    if not wait_for(future, seconds + 1):
        raise TimeoutError("no connection was made")
    return future.result()


def poll(is_ready: Callable[[], bool], seconds: float) -> bool:
    """Returns whether the condition came true in time."""
    deadline = time.monotonic() + seconds
    while not is_ready():
        if time.monotonic() > deadline:
            return False
        check_interrupt()
        time.sleep(_STORE_POLL_SECONDS)
    return True


def missing_keys(store: Any, keys: Sequence[str], seconds: float) -> list[str]:
    """Waits for keys in a store, and returns those that did not come in time."""
    if poll(lambda: store.check(keys), seconds):
        return []
    return [key for key in keys if not store.check([key])]


def meet(store: Any, rank: int, size: int, seconds: float) -> str:
    """Waits for all ranks, and returns a name on which they agree and which no earlier job has used.

    A store outlives a job, and then holds the addresses of dead processes. Counting attempts would not do, since a rank
    can die before it counts. So rank 0 makes a name up, and each other rank accepts it only when rank 0 has answered a
    token that this rank has just made up too.
    """
    return _invite(store, size, seconds) if rank == 0 else _join(store, rank, seconds)


def _invite(store: Any, size: int, seconds: float) -> str:
    meeting = secrets.token_hex(8)
    store.set("meeting", meeting)
    ranks = {f"{meeting}/token of {rank}": rank for rank in range(1, size)}
    if missing := missing_keys(store, list(ranks), seconds):
        raise TimeoutError(f"the ranks {[ranks[key] for key in missing]} are missing")
    for key in ranks:
        store.set(f"answer to {store.get(key).decode()}", meeting)
    return meeting


def _join(store: Any, rank: int, seconds: float) -> str:
    token = secrets.token_hex(8)
    asked: set[str] = set()

    def is_answered() -> bool:
        if store.check([f"answer to {token}"]):
            return True
        if store.check(["meeting"]) and (meeting := store.get("meeting").decode()) not in asked:
            store.set(f"{meeting}/token of {rank}", token)
            asked.add(meeting)
        return False

    if not poll(is_answered, seconds):
        raise TimeoutError("rank 0 is missing, or is still waiting for another rank")
    return str(store.get(f"answer to {token}").decode())
