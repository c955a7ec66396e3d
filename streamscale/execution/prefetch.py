"""Computing results on background threads, a few ahead of a caller that consumes them in order."""

from collections.abc import Callable, Generator, Iterable
from contextlib import closing
from functools import partial
from itertools import repeat, takewhile
from typing import Any

from streamscale.storage.ordered_runner import run_on_new_threads

_END_OF_ITEMS: Any = object()


def prefetch_results[Result](
    tasks: Iterable[Callable[[], Result]], thread_count: int, *, spare_task_count: int = 2
) -> Generator[Result]:
    """Yield each task's result in order. If `thread_count` is 0, run them on the calling thread.

    At most `thread_count + spare_task_count` results are pending; `spare_task_count` is 1 or more.
    """
    if thread_count == 0:
        return (task() for task in tasks)
    return run_on_new_threads(tasks, thread_count, max_pending=thread_count + spare_task_count)


def prefetch_items[Item](items: Iterable[Item]) -> Generator[Item]:
    """Yield `items`, advancing their iterator on a background thread."""
    get_next_item = partial(next, iter(items), _END_OF_ITEMS)
    with closing(prefetch_results(repeat(get_next_item), thread_count=1)) as results:
        yield from takewhile(lambda item: item is not _END_OF_ITEMS, results)
