"""Restricts KeyboardInterrupt to training, so that no signal aborts the saving of results."""

import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType

# Windows has no SIGHUP.
_SIGNALS = [number for number in signal.Signals if number.name in ("SIGINT", "SIGTERM", "SIGHUP")]


class _InterruptState(threading.local):
    is_pending = False
    is_allowed = False


_state = _InterruptState()


@contextmanager
def defer_interrupts() -> Iterator[None]:
    """Turn SIGINT, SIGTERM and SIGHUP into a KeyboardInterrupt that is raised on exit.

    Within `allow_interrupts` it is raised at once. An ignored signal, as under nohup, stays so.
    """
    try:
        with ExitStack() as handlers:
            if threading.current_thread() is threading.main_thread():
                for number in _SIGNALS:
                    if signal.getsignal(number) not in (signal.SIG_IGN, None):
                        previous_handler = signal.signal(number, _handle_signal)
                        handlers.callback(signal.signal, number, previous_handler)
            yield
        raise_pending_interrupt()
    finally:
        _state.is_pending = False


@contextmanager
def allow_interrupts() -> Iterator[None]:
    """Mark a section of `defer_interrupts` that a signal may abort."""
    try:
        _state.is_allowed = True
        raise_pending_interrupt()
        yield
    finally:
        _state.is_allowed = False


def raise_pending_interrupt() -> None:
    if _state.is_pending:
        _state.is_allowed = False  # A second signal must not abort the cleanup after the first.
        raise KeyboardInterrupt


def _handle_signal(number: int, frame: FrameType | None) -> None:
    _state.is_pending = True
    if _state.is_allowed:
        raise_pending_interrupt()
