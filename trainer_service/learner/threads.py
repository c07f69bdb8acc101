"""The learner's two kinds of thread: the coordinator, and the threads that it gives work to."""

import asyncio
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar, TypeVarTuple

_Result = TypeVar("_Result")
_Arguments = TypeVarTuple("_Arguments")


class Coordinator:
    """An event loop on a thread of its own. Other threads may use all methods but `start_task`."""

    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._tasks: set[asyncio.Task[Any]] = set()  # The event loop keeps only weak references.
        threading.Thread(target=self._run, name="coordinator", daemon=True).start()

    def call(self, coroutine: Coroutine[Any, Any, _Result]) -> _Result:
        """Run a coroutine on the coordinator, and wait for its result."""
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    def post(self, function: Callable[[*_Arguments], object], *arguments: *_Arguments) -> None:
        """Call a function on the coordinator, without waiting."""
        self._loop.call_soon_threadsafe(function, *arguments)

    def start_task(self, coroutine: Coroutine[Any, Any, _Result]) -> asyncio.Task[_Result]:
        task = self._loop.create_task(coroutine)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.remove)
        return task

    def stop(self) -> None:
        """Cancel the tasks that are left, such as those of open streams, and end the thread."""
        self.post(self._loop.stop)

    def _run(self) -> None:
        # On its exit, a runner cancels the loop's tasks, waits for them and closes the loop.
        with asyncio.Runner(loop_factory=lambda: self._loop):
            self._loop.run_forever()


class OwnerThread:
    """The one thread that touches some state. It runs the coordinator's calls in order."""

    def __init__(self, name: str) -> None:
        self._executor = ThreadPoolExecutor(1, name)

    def run(
        self, call: Callable[[*_Arguments], _Result], *arguments: *_Arguments
    ) -> asyncio.Future[_Result]:
        def guarded() -> _Result:
            try:
                return call(*arguments)
            except BaseException as error:
                if isinstance(error, Exception) and not isinstance(error, StopIteration):
                    raise
                # A plugin's `sys.exit` would end the event loop, and futures refuse StopIteration.
                raise RuntimeError(f"{error!r} was raised.") from error

        return asyncio.wrap_future(self._executor.submit(guarded))
