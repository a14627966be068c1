"""Concurrent work within one run. pyinfra evaluates a playbook once for each host."""

import inspect
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar, TypeVarTuple

import gevent
from gevent.pool import Group

T = TypeVar("T")
Item = TypeVar("Item")
Arguments = TypeVarTuple("Arguments")


@dataclass(eq=False, kw_only=True)
class Tasks:
    tasks: Group = field(default_factory=Group)
    _shared: dict[Hashable, "gevent.Greenlet[..., Any]"] = field(default_factory=dict)

    def call_once(
        self, function: Callable[[*Arguments], T], *arguments: *Arguments, key: Hashable = None
    ) -> T:
        """Call `function` for the first host that asks. The others wait and share its outcome.

        Calls of one function are the same if their arguments are equal, or else their `key`.
        """
        # A closure is a new object on each host, but has the same code.
        code = getattr(inspect.unwrap(function), "__code__", function)
        call = (function.__module__, code, arguments if key is None else key)
        if call not in self._shared:
            self._shared[call] = self.spawn(function, *arguments)
        result: T = self.outcome(self._shared[call])
        return result

    def each(self, work: Callable[[Item], T], items: Iterable[Item]) -> list[T]:
        """All at once, and outside pyinfra's pool, whose slots the waiting hosts hold."""
        tasks = [self.spawn(work, item) for item in items]
        gevent.joinall(tasks)
        return [self.outcome(task) for task in tasks]

    @contextmanager
    def meanwhile(self, work: Callable[[], object]) -> Iterator[None]:
        """Do `work` beside the block, and wait for it. If the block fails, it is called off."""
        task = self.spawn(work)
        try:
            yield
        except Exception:
            task.kill()
            raise
        self.outcome(task)

    def spawn(self, work: Callable[..., Any], *arguments: Any) -> "gevent.Greenlet[..., Any]":
        def outcome() -> Any:
            # Returned, because gevent prints a traceback for whatever a greenlet raises.
            try:
                return work(*arguments)
            except Exception as error:
                return error

        return self.tasks.spawn(outcome)

    @staticmethod
    def outcome(task: "gevent.Greenlet[..., Any]") -> Any:
        """Waits for a task from `spawn`, and raises what it has raised."""
        outcome = task.get()
        if isinstance(outcome, BaseException):
            raise outcome
        return outcome
