"""An event loop whose time jumps to the next timer, and processes on it that can be killed."""

import asyncio
import contextvars
import selectors

EPOCH = 1_800_000_000.0

_process = contextvars.ContextVar("process", default=None)


class _Jump(selectors.SelectSelector):
    now = 0.0

    def select(self, timeout=None):
        if timeout is None:
            raise RuntimeError("every task waits, and no timer is set")
        # A step takes a moment, or a wait until a deadline that rounds to now would never end.
        self.now += max(timeout, 1e-6)
        return []


class VirtualLoop(asyncio.SelectorEventLoop):
    def __init__(self):
        self._jump = _Jump()
        super().__init__(self._jump)
        self.set_task_factory(_task_of_current_process)

    def time(self):
        return self._jump.now


def clock():
    return EPOCH + asyncio.get_running_loop().time()


def _task_of_current_process(loop, coroutine, **options):
    task = asyncio.Task(coroutine, loop=loop, **options)
    if process := _process.get():
        process.tasks[task] = None
        task.add_done_callback(process.tasks.pop)
    return task


class Process:
    """Owns every task that its tasks start. Once killed, it reaches the API server no more, even to clean up."""

    def __init__(self, name):
        self.name = name
        self.alive = True
        self.tasks = {}

    def spawn(self, coroutine):
        context = contextvars.copy_context()
        context.run(_process.set, self)
        return context.run(asyncio.create_task, coroutine)

    def kill(self):
        self.alive = False
        for task in list(self.tasks):
            task.cancel()
