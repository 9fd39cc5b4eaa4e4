"""The guest's scratch directory, and cleanup after earlier guests of the same session."""

import os
import select
import stat

# How long an earlier guest gets to end its processes.
HANDOVER_SECONDS = 6
# While a tree is removed, a directory whose path is this much longer than the root's is moved up to
# the root. Otherwise the paths below it could exceed PATH_MAX.
MAX_DESCENT = 256


def remove(path: str) -> None:
    """Removes what it can of a tree, whatever its modes. It follows no symlink."""
    # A process that is still writing can refill a directory, hence the second pass.
    for _ in range(2):
        pending, directories = [path], []
        while pending:
            entry = pending.pop()
            try:
                mode = os.lstat(entry).st_mode
                if not stat.S_ISDIR(mode):
                    os.unlink(entry)
                    continue
                if mode & 0o700 != 0o700:
                    os.chmod(entry, 0o700)
                if len(entry) > len(path) + MAX_DESCENT:
                    deep, entry = entry, path + "/" + os.urandom(8).hex()
                    os.rename(deep, entry)
                directories.append(entry)
                pending += [entry + "/" + name for name in os.listdir(entry)]
            except OSError:
                continue
        for directory in reversed(directories):
            try:
                os.rmdir(directory)
            except OSError:
                continue
        if not os.path.lexists(path):
            return


def remove_if_settled(scratch_dir: str) -> None:
    """Leaves the directory to its probe if a write is noted there, which the probe then undoes."""
    try:
        if any(name.startswith("draft-") for name in os.listdir(scratch_dir)):
            return
    except OSError:
        pass
    remove(scratch_dir)


def nameless_file(scratch_dir: str) -> int:
    try:
        return os.memfd_create("errand")
    except (AttributeError, OSError):
        path = scratch_dir + "/side-" + os.urandom(8).hex()
        fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
        os.unlink(path)
        return fd


def open_stop(scratch_dir: str) -> int:
    """Makes the FIFO by which a later guest ends this one."""
    os.mkfifo(scratch_dir + "/stop", 0o600)
    return os.open(scratch_dir + "/stop", os.O_RDWR | os.O_NONBLOCK)


def end_predecessors(scratch_dir: str) -> None:
    parent, own = os.path.split(scratch_dir)
    prefix = own.rpartition("-")[0] + "-"
    try:
        names = [name for name in os.listdir(parent) if name.startswith(prefix) and name != own]
    except OSError:
        return
    for name in names:
        path = os.path.join(parent, name)
        try:
            found = os.lstat(path)
        except OSError:
            continue
        if stat.S_ISDIR(found.st_mode) and found.st_uid == os.geteuid():
            stop_guest(path)
            remove_if_settled(path)


def stop_guest(scratch_dir: str) -> None:
    try:
        with open(os.open(scratch_dir + "/stop", os.O_WRONLY | os.O_NONBLOCK), "wb", 0) as stop:
            stop.write(b"!")
            # A FIFO reports an error to its writers once its last reader has gone.
            poller = select.poll()
            poller.register(stop, 0)
            poller.poll(HANDOVER_SECONDS * 1000)
    except OSError:
        # Nobody holds the FIFO: that guest is dead already.
        return
