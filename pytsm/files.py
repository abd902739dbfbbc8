"""Replaces a file in one step, so that a failure or a kill leaves the old one whole."""

import contextlib
import errno
import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

_STAGING = ".pytsm-saving-"  # the start of the name of a folder in which a file is being written
_UNSUPPORTED = errno.EINVAL, errno.ENOSYS, errno.ENOTSUP


@contextlib.contextmanager
def _if_supported(*other_codes: int) -> Iterator[None]:
    """Passes over a call that the file system does not offer, as on many network shares."""
    try:
        yield
    except OSError as error:
        if error.errno not in (*_UNSUPPORTED, *other_codes):
            raise


def flush(path: Path) -> None:
    """Waits until a file's contents, or a folder's names, are on disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        with _if_supported():
            os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _set_mode(path: Path, mode: int) -> None:
    with _if_supported(errno.EPERM, errno.EACCES):
        path.chmod(mode)


def writable(path: str | os.PathLike[str]) -> Path:
    """The file that writing to ``path`` would replace. Raises if none can be written there."""
    target = Path(path).expanduser().resolve()
    if target.is_dir():
        raise IsADirectoryError(f"{path} is a folder; give the name of a file")
    if target.exists() and not target.is_file():
        raise OSError(f"{path} is a device or a pipe; give the name of an ordinary file")
    if not target.parent.is_dir():
        raise FileNotFoundError(f"the folder of {path} does not exist; create it first")
    if not os.access(target.parent, os.W_OK):
        raise PermissionError(f"the folder of {path} is read-only; choose another")
    if target.exists() and not os.access(target, os.W_OK):
        raise PermissionError(f"{path} is read-only; choose another name")
    return target


def _clear_abandoned(parent: Path) -> None:
    """Deletes the staging folders of killed saves. A save that is still running holds its lock."""
    for name in os.listdir(parent):  # noqa: PTH208  Several times faster in a large folder.
        if name.startswith(_STAGING):
            folder = parent / name
            with contextlib.suppress(OSError), (folder / "lock").open("r+b") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(folder)
            with contextlib.suppress(OSError):
                folder.rmdir()  # if its save was killed before it made the lock


@contextlib.contextmanager
def _staging(parent: Path) -> Iterator[Path]:
    """A hidden, locked folder. It also catches the temporary files that writers make themselves."""
    while True:  # until it is locked, another save may take a new folder for an abandoned one
        with contextlib.ExitStack() as stack:
            folder = Path(tempfile.mkdtemp(prefix=_STAGING, dir=parent))
            stack.callback(shutil.rmtree, folder, ignore_errors=True)
            try:
                lock = stack.enter_context((folder / "lock").open("xb"))
            except FileNotFoundError:
                continue
            with _if_supported(errno.ENOLCK):
                fcntl.flock(lock, fcntl.LOCK_EX)
            if (folder / "lock").exists():
                yield folder
                return


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yields a file to write, which takes the place of ``path`` if the block ends normally.

    The file has the target's suffixes, and ends up with its permissions. Whatever killed saves
    left in the same folder is deleted first.
    """
    target = writable(path)
    _clear_abandoned(target.parent)
    with _staging(target.parent) as folder:
        temporary = folder / f"new{''.join(target.suffixes[-2:])}"
        temporary.touch()
        # Read now, since some writers put a private file in the place of the temporary one.
        mode = (target if target.exists() else temporary).stat().st_mode
        yield temporary
        flush(temporary)
        _set_mode(temporary, mode)
        temporary.replace(target)
        flush(target.parent)
