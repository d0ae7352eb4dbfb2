"""Runs random file operations on sample folders, and prints what each gave.

random_operations.py make FOLDER FIRST_SEED COUNT
random_operations.py run FOLDER FIRST_SEED COUNT [SCRATCH_FOLDER]
"""

import glob
import io
import mmap
import os
import random
import shutil
import stat
import sys
import tempfile
from os import listdir, rename  # bound before the layer goes in
from pathlib import Path

NAMES = ["a", "b", "c", "é f"]
STEPS = 60


def make(root, rng, depth=0):
    os.makedirs(root)
    for name in NAMES:
        path, kind = os.path.join(root, name), rng.random()
        if kind < 0.35 and depth < 2:
            make(path, rng, depth + 1)
        elif kind < 0.7:
            Path(path).write_text(f"{name}{depth} on the disk")
        elif kind < 0.85:
            os.symlink(rng.choice([*NAMES, "a/b", *["../a", "../b"] * bool(depth)]), path)


def describe(status):
    return stat.filemode(status.st_mode), status.st_size if stat.S_ISREG(status.st_mode) else 0


def contents(path):
    if os.path.islink(path):
        return os.readlink(path)
    if os.path.isdir(path):
        return describe(os.stat(path)), {name: contents(f"{path}/{name}") for name in sorted(listdir(path))}
    return describe(os.stat(path)), Path(path).read_bytes()


def write(path, mode, data, opens=open):
    with opens(path, mode) as file:
        file.write(data)
        return file.name, file.mode, file.tell()


def scan(path):
    with os.scandir(path) as entries:
        return sorted(
            (entry.path, entry.is_symlink(), os.path.isdir(entry) and entry.is_dir(), describe(os.lstat(entry)))
            for entry in entries
        )


def with_descriptor(path, flags, use):
    descriptor = os.open(path, flags, 0o640)
    try:
        return use(descriptor)
    finally:
        os.close(descriptor)


def patch_mapped(descriptor):
    with mmap.mmap(descriptor, 0) as mapped:
        mapped[0] = ord("#")


def replace_atomically(folder, path, data):
    with tempfile.NamedTemporaryFile(dir=folder, delete=False) as file:
        file.write(data)
    try:
        os.replace(file.name, path)
    except OSError as error:
        os.remove(file.name)
        return error.errno


def set_time(path, seconds):
    try:
        os.utime(path, (seconds, seconds))
    except OSError as error:
        return error.errno  # before Python 3.13, it does not name the file
    return os.stat(path).st_mtime


def operations(p, q, name, data, rng):
    """`p` and `q` are paths of any type."""
    text, folder = os.fsdecode(p), os.O_RDONLY | os.O_DIRECTORY
    flags = rng.choice([os.O_WRONLY, os.O_RDWR]) | sum(
        rng.sample([os.O_CREAT, os.O_EXCL, os.O_NOFOLLOW, os.O_TRUNC], 2)
    )
    return {
        "write": lambda: write(p, rng.choice(["wb", "ab", "xb", "r+b", "w+b"]), data),
        "FileIO": lambda: write(p, rng.choice("wax"), data, io.FileIO),
        "os.open": lambda: with_descriptor(p, flags, lambda fd: os.write(fd, data)),
        "read": lambda: Path(text).read_bytes(),
        "mmap": lambda: with_descriptor(p, os.O_RDWR, patch_mapped),
        "truncate": lambda: os.truncate(p, rng.choice([0, 3, 40])),
        "touch": lambda: Path(text).touch(),
        "stat": lambda: describe(os.stat(p)),
        "lstat": lambda: describe(os.lstat(p)),
        "exists": lambda: (os.path.exists(p), os.path.lexists(p), os.access(p, os.R_OK), os.path.samefile(p, q)),
        "realpath": lambda: os.path.realpath(p),
        "readlink": lambda: os.readlink(p),
        "listdir": lambda: sorted(listdir(p)),
        "scandir": lambda: scan(p),
        "walk": lambda: sorted((top, sorted(folders), sorted(files)) for top, folders, files in os.walk(p)),
        "fwalk": lambda: sorted((top, sorted(folders), sorted(files)) for top, folders, files, _ in os.fwalk(text)),
        "glob": lambda: (sorted(glob.glob(f"{text}/*")), sorted(map(str, Path(text).glob("*")))),
        "mkdir": lambda: os.mkdir(p, 0o750),
        "makedirs": lambda: os.makedirs(p, exist_ok=True),
        "remove": lambda: os.remove(p),
        "rmdir": lambda: os.rmdir(p),
        "rmtree": lambda: shutil.rmtree(text) if rng.random() < 0.4 and not text.endswith(".") else None,
        "rename": lambda: rename(p, q),
        "replace": lambda: Path(text).replace(os.fsdecode(q)) and None,
        "move": lambda: os.renames(os.fspath(p), os.fspath(q)) if os.path.isfile(p) else None,
        "atomic": lambda: replace_atomically(rng.choice([None, "."]), p, data),
        "copy": lambda: shutil.copy2(text, os.fsdecode(q)),
        "symlink": lambda: os.symlink(rng.choice([name, os.path.abspath(os.fsdecode(q))]), p),
        "link": lambda: os.link(p, q, follow_symlinks=False),
        "chmod": lambda: os.chmod(p, rng.choice([0o700, 0o755])),
        "fchmod": lambda: with_descriptor(p, os.O_RDONLY, lambda fd: os.fchmod(fd, 0o751)),
        "utime": lambda: set_time(p, rng.randrange(10**9)),
        "unlink at": lambda: with_descriptor(p, folder, lambda fd: os.unlink(name, dir_fd=fd)),
        "mkdir at": lambda: with_descriptor(p, folder, lambda fd: (os.mkdir(name, dir_fd=fd), sorted(listdir(fd)))),
        "chdir": lambda: (os.chdir(p), os.getcwd(), os.mkdir(name), sorted(listdir()), os.path.exists("../a")),
    }


def run(root, rng):
    def any_path():
        path = rng.choice(NAMES)
        while path.count("/") < 3 and rng.random() < (0.6 if os.path.isdir(path) else 0.05):
            path += f"/{rng.choice(NAMES)}"
        path = rng.choice(["", "", "./", f"{root}/"]) + path + rng.choice([""] * 12 + ["/", "/."])
        return rng.choice([str, str, os.fsencode, Path])(path)

    for step in range(STEPS):
        os.chdir(root)
        p, q = any_path(), any_path()
        choices = operations(p, q, rng.choice(NAMES), b"step %d" % step, rng)
        name = rng.choice([*choices, *["rename", "write", "mkdir"] * 2])
        try:
            result = choices[name]()
        except (OSError, ValueError, TypeError) as error:
            # Kernels differ in which of two errors they report for such a path.
            has_slash = any(os.fsdecode(path).endswith("/") for path in (p, q))
            result = "an error" if has_slash else f"{type(error).__name__}: {error}"
        yield name, p, q, result
    yield contents(root)


if __name__ == "__main__":
    action, folder, first, count, *scratch = sys.argv[1:]
    if scratch:
        from gradsafe_plugins.fix.scratch.entering import enter

        enter(*scratch)
    for seed in range(int(first), int(first) + int(count)):
        # A link that is moved may point upwards, and must not reach another sample.
        root = f"{folder}/{seed}/up/up/top"
        if action == "make":
            make(root, random.Random(seed))
            Path(folder, str(seed), "up", "up", "keep").touch()
        else:
            for line in run(root, random.Random(seed)):
                print(seed, ascii(line))
