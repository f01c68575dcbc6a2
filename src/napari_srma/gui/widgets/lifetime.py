"""The lifetimes of sessions and of connections to them."""

import atexit
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any
from weakref import WeakMethod, WeakValueDictionary, ref

from napari import Viewer
from psygnal import SignalInstance
from qtpy.QtCore import QObject
from qtpy.QtWidgets import QApplication

from napari_srma.gui.layers.context import ViewerContext
from napari_srma.gui.state.controller import Controller
from napari_srma.gui.state.jobs import JobRunner
from napari_srma.gui.widgets.scheduler import QtScheduler, get_thread_pool

_contexts_by_viewer_id: WeakValueDictionary[int, ViewerContext] = WeakValueDictionary()
_destroyed_slots: set[Callable[[], None]] = set()
"""Keeps slots of `destroyed` reachable. If the garbage collector cleared one together with its
widget, PyQt would still call it, and crash."""


def close_sessions() -> None:
    """Save pending edits, cancel all jobs, and wait for the worker threads."""
    for context in list(_contexts_by_viewer_id.values()):
        context.session.close()
    with suppress(RuntimeError):  # PyQt may already have deleted the pool.
        get_thread_pool().waitForDone()


@cache
def _register_exit_handlers() -> None:
    QApplication.instance().aboutToQuit.connect(close_sessions)
    atexit.register(close_sessions)  # A script may exit without running the event loop.


def get_viewer_context(viewer: Viewer) -> ViewerContext:
    """Return the viewer's context, creating it on first use."""
    # napari gives each panel its own proxy, which would break identity tests on layers.
    viewer = getattr(viewer, "__wrapped__", viewer)
    context = _contexts_by_viewer_id.get(id(viewer))
    if context is None:
        context = _contexts_by_viewer_id[id(viewer)] = ViewerContext(viewer, QtScheduler())
        _register_exit_handlers()
    return context


def _connect_destroyed(widget: QObject, callback: Callable[[], None]) -> None:
    def invoke_callback() -> None:
        _destroyed_slots.discard(invoke_callback)
        callback()

    _destroyed_slots.add(invoke_callback)
    widget.destroyed.connect(invoke_callback)


def close_with_widget(widget: QObject, resource: Controller | JobRunner) -> None:
    """Close `resource`, which is held weakly, when Qt destroys `widget`."""
    resource_reference = ref(resource)

    def close() -> None:
        if live_resource := resource_reference():
            live_resource.close()

    _connect_destroyed(widget, close)


def subscribe(method: Any, *signals: SignalInstance) -> None:
    """Connect a widget's bound `method` to `signals` until Qt destroys the widget."""
    method_reference = WeakMethod(method)

    def disconnect() -> None:
        if live_method := method_reference():
            for signal in signals:
                signal.disconnect(live_method)

    for signal in signals:
        signal.connect(method)
    _connect_destroyed(method.__self__, disconnect)
