"""Hands file descriptors to other processes on this machine.

A message carries only a ticket, for which the receiver gets the descriptor from a thread of the sender. The standard
library's way duplicates the descriptor for each message on its way, and a long queue then exhausts them.
"""

import contextlib
import os
import socket
import sys
import threading
from multiprocessing import util

# Where to ask, and a secret that is good once.
Ticket = tuple[str, bytes]

_SECRET_BYTES = 16
# How long a client that has connected may take to show its ticket.
_PATIENCE_SECONDS = 10.0
# How long a process that is ending waits for the next claim.
_LINGER_SECONDS = 0.5


class _Counter:
    """Where this process's tickets are redeemed."""

    def __init__(self) -> None:
        name = f"demitasse-{os.urandom(8).hex()}"
        # An abstract address leaves no file behind.
        self.address = f"\0{name}" if sys.platform == "linux" else os.path.join(util.get_temp_dir(), name)
        self.offers: dict[bytes, tuple[int, object]] = {}
        self.served = threading.Condition()
        self.listener = socket.socket(socket.AF_UNIX)
        self.listener.settimeout(None)
        self.listener.bind(self.address)
        self.listener.listen()
        threading.Thread(target=self._serve, name="demitasse-descriptors", daemon=True).start()

    def _serve(self) -> None:
        while True:
            # A client that dies must not end the service for the others.
            with contextlib.suppress(OSError), self.listener.accept()[0] as client:
                self._redeem(client)
            with self.served:
                self.served.notify_all()

    def _redeem(self, client: socket.socket) -> None:
        client.settimeout(_PATIENCE_SECONDS)
        secret = client.recv(_SECRET_BYTES)
        if secret in self.offers:
            try:
                socket.send_fds(client, [b"\0"], [self.offers[secret][0]])
            finally:
                del self.offers[secret]

    def linger(self) -> None:
        with self.served:
            while self.offers and self.served.wait(_LINGER_SECONDS):
                pass


_counter: _Counter | None = None
_opening = threading.Lock()


def offer(descriptor: int, owner: object) -> Ticket:
    """A ticket for the descriptor. `owner`, which keeps that open, is held until the ticket is redeemed."""
    global _counter
    with _opening:
        _counter = _counter or _Counter()
    secret = os.urandom(_SECRET_BYTES)
    _counter.offers[secret] = descriptor, owner
    return _counter.address, secret


def claim(ticket: Ticket) -> int:
    """The descriptor, which is the caller's to close."""
    address, secret = ticket
    with socket.socket(socket.AF_UNIX) as server:
        server.settimeout(None)
        try:
            server.connect(address)
            server.sendall(secret)
            answer, descriptors, _, _ = socket.recv_fds(server, 1, 1)
        except (ConnectionError, FileNotFoundError) as error:
            raise ConnectionError(
                "the process that sent this tensor has ended\nhelp: keep it alive until the tensor is received"
            ) from error
    if not descriptors:
        raise OSError("this process has too many open files" if answer else "this tensor has been received before")
    return descriptors[0]


def _linger() -> None:
    if _counter is not None:
        _counter.linger()


def _linger_at_exit(_: object = None) -> None:
    # Queues flush at the priority -5, and that is when their last tickets are made.
    util.Finalize(None, _linger, exitpriority=-10)


def _forget_parent() -> None:
    global _counter, _opening
    if _counter is not None:
        _counter.listener.close()
        _counter.offers.clear()
    _counter, _opening = None, threading.Lock()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_forget_parent)
util.register_after_fork(_linger, _linger_at_exit)
_linger_at_exit()
