"""Time that passes only while everything waits, for gevent, asyncio and the `time` module."""

import asyncio
import heapq
import itertools
import time
from collections import deque
from contextlib import contextmanager
from datetime import datetime
from types import SimpleNamespace

import gevent
from gevent._hub_local import get_hub_if_exists, set_hub
from gevent.hub import Hub

# A run that takes longer than this is taken to hang.
LONGEST_RUN = 3600


class Clock:
    def __init__(self):
        self.now = 0.0
        self._epoch = time.time()

    def sleep(self, seconds):
        self.now += seconds

    def stand_ins(self):
        clock = self

        class Datetime(datetime):
            @classmethod
            def now(cls, tz=None):
                return datetime.fromtimestamp(clock._epoch + clock.now, tz)

        return {
            time.monotonic: lambda: self.now,
            time.perf_counter: lambda: self.now,
            time.time: lambda: self._epoch + self.now,
            time.process_time: lambda: 0.0,
            time.thread_time: lambda: 0.0,
            time.sleep: self.sleep,
            datetime: Datetime,
            asyncio.run: self._run_coroutine,
        }

    def overlap(self, work):
        """Do `work` in one go, and then let other greenlets run for as long as it has taken."""
        began = self.now
        try:
            return work()
        finally:
            seconds, self.now = self.now - began, began
            gevent.sleep(seconds)

    @contextmanager
    def driving_gevent(self):
        """No greenlet outlives the block."""
        earlier, hub, spawned = get_hub_if_exists(), Hub(_GeventLoop(self)), []
        set_hub(hub)
        gevent.Greenlet.add_spawn_callback(note := lambda greenlet: spawned.append(greenlet))
        try:
            yield
        finally:
            gevent.Greenlet.remove_spawn_callback(note)
            gevent.killall(spawned)
            # With its loop, which the next hub would otherwise inherit.
            hub.destroy(destroy_loop=True)
            set_hub(earlier)

    def _run_coroutine(self, coroutine):
        with asyncio.Runner(loop_factory=lambda: _AsyncioLoop(self)) as runner:
            return runner.run(coroutine)


class _AsyncioLoop(asyncio.BaseEventLoop):
    def __init__(self, clock):
        super().__init__()
        self._selector = SimpleNamespace(select=clock.sleep)

    def run_in_executor(self, executor, function, *arguments):
        future = self.create_future()
        future.set_result(function(*arguments))
        return future

    def _process_events(self, events):
        pass


class _GeventLoop:
    """As much of gevent's ILoop as it takes to wait for greenlets and timers."""

    default = False

    def __init__(self, clock):
        self.clock, self.ready, self.timers, self.order = clock, deque(), [], itertools.count()
        self._deadline = clock.now + LONGEST_RUN

    def run_callback(self, function, *arguments):
        self.ready.append(call := _Call(self, 0))
        call.callback, call.args = function, arguments
        return call

    run_callback_threadsafe = run_callback

    def timer(self, after, repeat=0, ref=True, priority=None):
        return _Call(self, after)

    def idle(self):
        return _Call(self, 0)

    def update_now(self):
        pass

    def destroy(self):
        pass

    def run(self):
        while self.ready or self.timers:
            if self.ready:
                self.ready.popleft().fire()
                continue
            due, _, timer = heapq.heappop(self.timers)
            if timer.pending:
                self.clock.now = max(self.clock.now, due)
                timer.fire()
            if self.clock.now > self._deadline:
                self._deadline += LONGEST_RUN
                self.error_handler.parent.throw(TimeoutError("the run does not end"))


class _Call:
    """A timer, or a callback."""

    def __init__(self, loop, after):
        self.loop, self.after, self.callback, self.args = loop, after, None, ()

    @property
    def pending(self):
        return self.callback is not None

    active = pending

    def start(self, callback, *arguments, update=None):
        self.callback, self.args, loop = callback, arguments, self.loop
        heapq.heappush(loop.timers, (loop.clock.now + self.after, next(loop.order), self))

    def fire(self):
        callback, self.callback = self.callback, None
        if callback:
            callback(*self.args)

    def stop(self, *_):
        self.callback = None

    close = __exit__ = stop

    def __enter__(self):
        return self

    def __bool__(self):
        return self.pending
