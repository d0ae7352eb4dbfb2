"""What is on the disk, for tests that must leave it as it was."""

from pathlib import Path


def files_in(folder):
    """Relative path -> mode, times, inode and contents, for the folder and all that is below it."""
    found = {}
    for path in [Path(folder), *Path(folder).rglob("*")]:
        status = path.lstat()
        data = path.read_bytes() if not path.is_symlink() and path.is_file() and status.st_size < 10**8 else None
        found[str(path.relative_to(folder))] = (
            status.st_mode,
            status.st_mtime_ns,
            status.st_ctime_ns,
            status.st_ino,
            data,
        )
    return found
