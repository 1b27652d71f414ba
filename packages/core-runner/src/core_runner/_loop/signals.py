"""Turning SIGTERM and a first SIGINT into a request to save and exit."""

import functools
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NoReturn

from core_runner._data.introspection import find_loaders_with_workers
from core_runner._data.worker_signals import shield_workers

_SIGNALS = (signal.SIGTERM, signal.SIGINT)
_EXIT_TIMEOUT_SECONDS = 2  # The time allowed for a clean exit after a second SIGINT.


class Interrupted(BaseException):
    """Exits the loop after the checkpoint that a signal requested is written."""

    def __init__(self, signal_number: int) -> None:
        self.signal_number = signal_number


@contextmanager
def defer_signals(notify: Callable[[int], None], loaders: Iterable[Any]) -> Iterator[None]:
    """Pass signals to `notify` during the block, and make the workers of `loaders` ignore them.

    A second SIGINT raises `KeyboardInterrupt`.
    """
    owner_pid, interrupt_count = os.getpid(), 0

    def handle_signal(number: int, _frame: object) -> None:
        nonlocal interrupt_count
        if os.getpid() != owner_pid:  # A forked child has inherited this handler.
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        interrupt_count += number == signal.SIGINT
        if interrupt_count > 1:
            raise KeyboardInterrupt
        if number == signal.SIGINT:
            with suppress(OSError):  # SIGINT may have ended the reader of a pipe.
                os.write(2, b"\nsaving after this step; press Ctrl-C again to exit at once\n")
        notify(number)

    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in _SIGNALS:
                previous = signal.signal(number, handle_signal)
                stack.callback(signal.signal, number, previous or signal.SIG_DFL)
            for leaf in {
                id(x): x for loader in loaders for x in find_loaders_with_workers(loader)
            }.values():
                shield_workers(leaf, stack)
        yield


@contextmanager
def exit_on_second_interrupt() -> Iterator[None]:
    """Let a second SIGINT end a rank that is blocked in a collective.

    No Python handler runs there, but the interpreter still writes each signal number to its wakeup
    socket, which a thread reads.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    receiver, sender = socket.socketpair()
    sender.setblocking(False)
    has_exited = threading.Event()

    def watch_interrupts() -> None:
        interrupt_count = 0
        with receiver:
            while interrupt_count < 2 and (number := receiver.recv(1)) and not has_exited.is_set():
                interrupt_count += number[0] == signal.SIGINT
            if not has_exited.wait(_EXIT_TIMEOUT_SECONDS):
                os._exit(128 + signal.SIGINT)

    _disable_wakeups_in_children()
    previous = signal.set_wakeup_fd(sender.fileno())
    watcher = threading.Thread(target=watch_interrupts, daemon=True)
    watcher.start()
    try:
        yield
    finally:
        signal.set_wakeup_fd(previous)
        has_exited.set()
        with sender:
            sender.shutdown(socket.SHUT_WR)  # Closing is not enough: forked workers hold it too.
            watcher.join()


@functools.cache
def _disable_wakeups_in_children() -> None:
    """Disable the wakeup socket in forked children, whose SIGINT would count as a second one."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=lambda: signal.set_wakeup_fd(-1))


def exit_by_signal(number: int) -> NoReturn:
    """Deliver the signal to its previous handler, and exit if that handler returns."""
    sys.stdout.flush()
    sys.stderr.flush()
    signal.raise_signal(number)
    raise SystemExit(128 + number)
