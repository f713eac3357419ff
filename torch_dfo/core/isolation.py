"""Restores torch's process-wide and thread-local state after a step, however the step ends.

A KeyboardInterrupt can arrive between any two bytecodes, including those that enter or exit a
context manager. So each cleanup here is idempotent, and is repeated if it is interrupted.
"""

import contextlib
import functools
import threading
import traceback
from collections.abc import Callable, Iterator
from typing import Any

from .torch_compat import ThreadState, disable_dynamo, get_global_settings

_INTERRUPTS = (KeyboardInterrupt, SystemExit)  # signal handlers raise these

_lock = threading.RLock()
_active_calls: set[object] = set()  # of all threads
_saved_values: dict[Callable[[Any], object], Any] = {}  # by setter


def _acquire_global_settings(token: object) -> None:
    with _lock:
        _active_calls.add(token)
        for setting in get_global_settings():
            _saved_values.setdefault(setting.set, setting.get())
            setting.set(setting.required_value)


def _release_global_settings(token: object) -> None:
    with _lock:
        _active_calls.discard(token)
        if not _active_calls:
            for set_value, value in _saved_values.items():
                set_value(value)
            _saved_values.clear()


def _close_suspended_contexts(interrupt: BaseException) -> None:
    """Finishes a `contextmanager` generator whose `__enter__` or `__exit__` was interrupted.

    Its cleanup would otherwise run at some later time, when the traceback is freed.
    """
    for frame, _ in traceback.walk_tb(interrupt.__traceback__):
        if frame.f_code.co_name in ("__enter__", "__exit__"):
            context = frame.f_locals.get("self")
            if isinstance(context, contextlib._GeneratorContextManager):
                context.gen.close()


def isolate_state[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Runs `function` eagerly, under `get_global_settings()`, and then restores torch's state.

    The first of several overlapping calls saves the global settings, and the last restores them.
    """

    @functools.wraps(function)
    def run_isolated(*args: P.args, **kwargs: P.kwargs) -> R:
        thread_state, token = ThreadState.capture(), object()

        def restore_state() -> None:
            thread_state.restore()
            _release_global_settings(token)

        try:
            _acquire_global_settings(token)
            return function(*args, **kwargs)
        except _INTERRUPTS as interrupt:
            _close_suspended_contexts(interrupt)
            raise
        finally:
            try:  # not `ensure_cleanup`, which depends on the handler above
                restore_state()
            except _INTERRUPTS:
                restore_state()
                raise

    return disable_dynamo(run_isolated)


@contextlib.contextmanager
def ensure_cleanup(cleanup: Callable[[], object]) -> Iterator[None]:
    """Completes the idempotent `cleanup` after the block. Use it under `isolate_state`."""
    try:
        yield
    finally:
        try:
            cleanup()
        except _INTERRUPTS:
            cleanup()
            raise
