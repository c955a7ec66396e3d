"""A progress bar on standard error."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def show_progress_bar(
    title: str, total_bytes: int | None, is_enabled: bool | None
) -> Iterator[Callable[[int], None]]:
    """Yield a function that advances the bar by a number of bytes.

    If `is_enabled` is None, the bar is shown only on a terminal, and is erased at the end.
    """
    is_transient = is_enabled is None
    if is_enabled is None:
        is_enabled = sys.stderr is not None and sys.stderr.isatty()
    if not is_enabled:
        yield lambda byte_count: None
        return

    from rich import progress
    from rich.console import Console

    bar = progress.Progress(
        progress.TextColumn("{task.description}"),
        progress.BarColumn(),
        progress.DownloadColumn(),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(),
        console=Console(stderr=True),
        transient=is_transient,
        redirect_stdout=False,
    )
    with bar:
        task_id = bar.add_task(title, total=total_bytes)
        yield lambda byte_count: bar.advance(task_id, byte_count)
        if total_bytes:
            bar.update(task_id, completed=total_bytes)
