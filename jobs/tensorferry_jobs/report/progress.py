"""Progress, on standard error: a bar in a terminal, and otherwise a line now and then."""

from __future__ import annotations

import sys
import time
from datetime import datetime, timedelta

from tensorferry_jobs.report.terminal import counted, size_text

_LINE_SECONDS = 30
_FRAME_SECONDS = 0.1


class Progress:
    """Counts, and shows nothing."""

    def __init__(self, job: str) -> None:
        self.job = job
        self.files = 0
        self.expected = self.done = 0  # bytes

    def expect(self, size: int) -> None:
        self.expected += size

    def advance(self, size: int) -> None:
        self.done += size

    def announce(self, dashboard: str | None) -> None:
        """The cluster is up."""

    def tick(self) -> None:
        """Show the counts, if it is time to."""

    def close(self) -> None:
        """Take the display down."""


def progress_for(job: str, *, quiet: bool) -> Progress:
    if quiet:
        return Progress(job)
    return _Bar(job) if sys.stderr.isatty() else _Lines(job)


class _Lines(Progress):
    def __init__(self, job: str) -> None:
        super().__init__(job)
        self._began = self._shown = time.monotonic()

    def tick(self) -> None:
        now = time.monotonic()
        if now - self._shown < _LINE_SECONDS:
            return
        self._shown = now
        rate = max(self.done, 0) / (now - self._began)
        left = timedelta(seconds=round((self.expected - self.done) / rate)) if rate else "?"
        print(
            f"{datetime.now():%Y-%m-%d %H:%M:%S} {self.job}: {counted(self.files, 'file')} done; "
            f"{size_text(max(self.done, 0))} of the {size_text(self.expected)} found so far, "
            f"{size_text(rate)}/s, {left} left",
            file=sys.stderr,
            flush=True,
        )


class _Bar(Progress):
    def __init__(self, job: str) -> None:
        from rich import console, progress

        super().__init__(job)
        self._bar = progress.Progress(
            progress.TextColumn("{task.description}"),
            progress.BarColumn(),
            progress.DownloadColumn(),
            progress.TextColumn("{task.fields[files]:,} files"),
            progress.TransferSpeedColumn(),
            progress.TimeRemainingColumn(),
            console=console.Console(stderr=True),
            transient=True,
            auto_refresh=False,  # that takes a thread, and a process with threads cannot fork
            redirect_stdout=False,
        )
        self._task = self._bar.add_task(job, total=None, files=0)
        self._bar.start()
        self._shown = 0.0

    def announce(self, dashboard: str | None) -> None:
        if dashboard:
            self._bar.console.print(f"Dask dashboard: {dashboard}", markup=False)

    def tick(self) -> None:
        if time.monotonic() - self._shown < _FRAME_SECONDS:
            return
        self._shown = time.monotonic()
        total, done = self.expected or None, max(self.done, 0)
        self._bar.update(self._task, total=total, completed=done, files=self.files, refresh=True)

    def close(self) -> None:
        self._bar.stop()
