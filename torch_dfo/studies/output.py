"""Terminal output: messages, tables and progress bars."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table

# File and column names are user input, and must never be parsed as markup.
console = Console(markup=False, emoji=False, highlight=False)


def print_message(text: str) -> None:
    console.print(text, soft_wrap=True)


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Print a table whose first column names the row and whose other columns hold numbers."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    for index, name in enumerate(header):
        table.add_column(name, justify="right" if index else "left", overflow="fold")
    for row in rows:
        table.add_row(*row)
    print_message(f"\n{title}")
    console.print(table)


@contextmanager
def show_progress_bar(name: str) -> Iterator[Callable[[float, str], None]]:
    """Yield a function that takes the completed fraction and a status line."""
    columns = (
        TextColumn("{task.description:<7}", markup=False),
        BarColumn(bar_width=20),
        TimeElapsedColumn(),
        TextColumn("{task.fields[status]}", markup=False),
    )
    # Rendering competes with the timed steps, so refresh_per_second is low.
    with Progress(*columns, console=console, refresh_per_second=2) as progress:
        task = progress.add_task(name, total=1, status="warming up")
        yield lambda fraction, status: progress.update(task, completed=fraction, status=status)
