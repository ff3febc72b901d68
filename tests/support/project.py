"""A folder with a user's files, and the processes that a test starts in it."""

import contextlib
import os
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import psutil

BIN = Path(sys.executable).parent


class Started(subprocess.Popen):
    """A process that a test has started, which may be a supervisor."""

    def workers(self):
        found = []
        for child in psutil.Process(self.pid).children():
            with contextlib.suppress(psutil.Error):
                found += [child] * ("work" in child.cmdline())
        return found

    def kill(self):
        """Kills it together with its workers."""
        self.send_signal(signal.SIGSTOP)
        for worker in self.workers() if self.returncode is None else ():
            with contextlib.suppress(psutil.NoSuchProcess):
                worker.kill()
        super().kill()


class Project:
    def __init__(self, folder):
        self.folder = folder
        self.env = {}
        self._processes = []
        folder.mkdir(parents=True, exist_ok=True)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self._processes:
            process.kill()
            process.wait()

    def write(self, name, text):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text))
        return path

    def read(self, name):
        path = self.folder / name
        return path.read_text() if path.exists() else ""

    def run(self, *arguments, **options):
        """Run `workhorse` to its end."""
        command = [BIN / "workhorse", *map(str, arguments)]
        options = {"input": "", "timeout": 60, **options}
        return subprocess.run(
            command, cwd=self.folder, env=os.environ | self.env, capture_output=True, text=True, **options
        )

    def start(self, *arguments, program="workhorse"):
        """Start `workhorse`, or another program of this environment. `process.output()` is what it has printed."""
        log = self.folder / f"process-{len(self._processes)}.out"
        with log.open("wb") as output:
            process = Started(
                [BIN / program, *map(str, arguments)],
                cwd=self.folder,
                env=os.environ | self.env,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )
        process.output = log.read_text
        self._processes.append(process)
        return process
