"""What the scratch layer of `gradsafe fix` adds to reading a data set. Run: python benchmarks/scratch_layer.py"""

import os
import tempfile
import timeit
from pathlib import Path

from gradsafe_plugins.fix.scratch.entering import enter
from gradsafe_plugins.fix.scratch.folder import ScratchFolder

FILES = 5000


def read_all(paths):
    for path in paths:
        with open(path, "rb") as file:
            file.read()


def measure(folder, paths):
    """Microseconds for each file."""
    jobs = {"open and read": lambda: read_all(paths), "os.walk": lambda: list(os.walk(folder))}
    return {name: min(timeit.repeat(job, number=1, repeat=5)) / FILES * 1e6 for name, job in jobs.items()}


def main():
    scratch = ScratchFolder()
    with tempfile.TemporaryDirectory() as folder:
        samples = Path(folder, "data", "train", "cats")
        samples.mkdir(parents=True)
        paths = [samples / f"{index}.jpg" for index in range(FILES)]
        for path in paths:
            path.write_bytes(bytes(10_000))
        plain = measure(folder, paths)
        if os.fork() == 0:  # a process cannot leave the layer
            enter(scratch.path)
            Path(folder, "log.txt").touch()
            for name, time in measure(folder, paths).items():
                print(f"{name}: {plain[name]:.1f} µs a file, {time:.1f} µs under the layer", flush=True)
            os._exit(0)
        os.wait()
    scratch.remove()


if __name__ == "__main__":
    main()
