"""A real pseudo-terminal to run weft-run in."""

import os
import select


class Terminal:
    """`screen` is what has been read from it so far. `shell` is a command to start weft-run."""

    def __init__(self, bench, arguments, shell=(), **options):
        self._fd, theirs = os.openpty()
        streams = dict.fromkeys(["stdin", "stdout", "stderr"], theirs)
        # As its controlling terminal, so that Ctrl-C and job control work as in a shell.
        prefix = ["setsid", "--ctty", *shell]
        self.launcher = bench.start(arguments, prefix=prefix, **streams, **options)
        os.close(theirs)
        self._output, self._seen = "", 0

    @property
    def screen(self):
        """The lines as they look, once those that were erased have gone."""
        return [line.rpartition("\r\x1b[K")[2] for line in self._output.split("\r\n")]

    def expect(self, text):
        """Reads until `text` has come, after whatever was expected before it."""
        while (found := self._output.find(text, self._seen)) < 0:
            assert self._read(), self._output
        self._seen = found + len(text)

    def expect_any(self, texts):
        """As `expect`, and returns the one that came first."""
        while not (found := [text for text in texts if text in self._output[self._seen :]]):
            assert self._read(), self._output
        self.expect(first := min(found, key=self._output[self._seen :].find))
        return first

    def type(self, text):
        os.write(self._fd, text.encode())

    def answer(self, prompt, line):
        self.expect(prompt)
        self.type(line + "\n")

    def finish(self):
        while self._read():
            pass
        return self.launcher.wait(60)

    def _read(self):
        assert select.select([self._fd], [], [], 60)[0], self._output
        try:
            data = os.read(self._fd, 4096)
        except OSError:  # Nothing has the other end open.
            return False
        self._output += data.decode(errors="replace")
        return bool(data)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        os.close(self._fd)
