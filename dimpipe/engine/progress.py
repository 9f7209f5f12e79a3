"""Progress on standard error: a bar on a terminal, timestamped lines in a log."""

import sys
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from datetime import timedelta
from typing import Protocol

# A log gets its first line early. The wait between lines then doubles, up to a limit.
_FIRST_LINE_SECONDS = 1.0
_LONGEST_SILENCE_SECONDS = 60.0


class Advance(Protocol):
    def __call__(self, parts: int = 1) -> None: ...


class Progress(Protocol):
    def track(self, label: str, total: int, done: int = 0) -> AbstractContextManager[Advance]:
        """Follow work of `total` parts; the caller calls what this yields as each one ends."""

    def say(self, text: str) -> None:
        """Mention an event."""


class Silent:
    """Shows nothing."""

    @contextmanager
    def track(self, label: str, total: int, done: int = 0) -> Iterator[Advance]:
        yield lambda parts=1: None

    def say(self, text: str) -> None:
        pass


class Bar:
    """A bar that disappears when the work ends."""

    @contextmanager
    def track(self, label: str, total: int, done: int = 0) -> Iterator[Advance]:
        from rich import progress
        from rich.console import Console

        with progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.TaskProgressColumn(),
            progress.TimeRemainingColumn(),
            "left",
            console=Console(stderr=True),
            transient=True,
        ) as bar:
            task = bar.add_task(label, total=total, completed=done)
            yield lambda parts=1: bar.advance(task, parts)

    def say(self, text: str) -> None:
        print(text, file=sys.stderr, flush=True)


class Log:
    """Timestamped lines. Work that ends within a second is not mentioned."""

    @contextmanager
    def track(self, label: str, total: int, done: int = 0) -> Iterator[Advance]:
        started, before, due = time.monotonic(), done, _FIRST_LINE_SECONDS

        def advance(parts: int = 1) -> None:
            nonlocal done, due
            done += parts
            elapsed = time.monotonic() - started
            if elapsed >= due and before < done < total:
                left = timedelta(seconds=round(elapsed * (total - done) / (done - before)))
                self.say(f"{label}: {done / total:.0%}, {left} left")
                due = elapsed + min(elapsed, _LONGEST_SILENCE_SECONDS)

        yield advance
        if (elapsed := time.monotonic() - started) >= _FIRST_LINE_SECONDS:
            self.say(f"{label}: done in {elapsed:.1f} s")

    def say(self, text: str) -> None:
        print(time.strftime("%Y-%m-%d %H:%M:%S"), text, file=sys.stderr, flush=True)


def progress_for_stderr() -> Progress:
    return Bar() if sys.stderr.isatty() else Log()
