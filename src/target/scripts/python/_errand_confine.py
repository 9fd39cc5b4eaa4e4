"""Confines this process and its children with Landlock."""

import os
import stat
import sys

# These numbers are the same on every architecture that Python supports, bar MIPS and Alpha.
CREATE_RULESET, ADD_RULE, RESTRICT_SELF = 444, 445, 446
PR_SET_NO_NEW_PRIVS = 38
# A Python that was built against an old C library lacks the name.
O_PATH = getattr(os, "O_PATH", 0o10000000)

EXECUTE, WRITE_FILE, READ_FILE, READ_DIR, REMOVE_FILE = 1, 2, 4, 8, 32
MAKE_REG, REFER, TRUNCATE = 1 << 8, 1 << 13, 1 << 14
READ = EXECUTE | READ_FILE | READ_DIR
OF_FILES = EXECUTE | WRITE_FILE | READ_FILE | TRUNCATE

# Only these parts of a prefix are readable, since projects may live in /usr/src.
IN_A_PREFIX = "bin sbin lib lib32 lib64 libexec share ssl pyvenv.cfg"
IN_ETC = """alternatives ca-certificates fonts gai.conf group host.conf hosts ld.so.cache
    ld-musl-x86_64.path ld-musl-aarch64.path locale.alias localtime mime.types nsswitch.conf
    os-release passwd pki/ca-trust pki/tls/certs protocols python3 resolv.conf services
    ssl/cert.pem ssl/certs ssl/openssl.cnf timezone"""
OF_THE_SYSTEM = """/dev/random /dev/urandom /nix/store /proc/cpuinfo /proc/meminfo /proc/self
    /proc/stat /sys/devices/system/cpu"""


def within(path: str, directory: str) -> bool:
    return (path + "/").startswith(directory.rstrip("/") + "/")


def readable(hidden: "list[str]") -> "list[str]":
    """What Python needs to run."""
    prefixes = {"", "/usr", "/usr/local", sys.prefix, sys.base_prefix}
    paths = [f"{prefix}/{name}" for prefix in prefixes for name in IN_A_PREFIX.split()]
    paths += ["/etc/" + name for name in IN_ETC.split()] + OF_THE_SYSTEM.split()
    # An editable install puts a project on the import path.
    imports = map(os.path.realpath, sys.path)
    private = [directory for directory in hidden if directory != "/"]
    return paths + [path for path in imports if not any(within(path, one) for one in private)]


def around(path: str, hidden: "list[str]") -> "list[str]":
    """`path`, or if it contains a hidden directory, the paths that cover everything else in it."""
    if path in hidden:
        return []
    if not any(within(directory, path) for directory in hidden):
        return [path]
    with os.scandir(path) as entries:
        beside = [entry.path for entry in entries if not entry.is_symlink()]
    return [part for entry in beside for part in around(entry, hidden)]


def confine(run_dir: str, hidden: "list[str]") -> bool:
    """Applies Landlock. Returns False, with no access restricted, if this kernel cannot."""
    if sys.platform != "linux":
        return False
    try:
        import ctypes
    except ImportError:
        return False
    libc = ctypes.CDLL(None)

    def syscall(*args: "int | bytes | None") -> int:
        return int(libc.syscall(*(ctypes.c_long(a) if isinstance(a, int) else a for a in args)))

    version = syscall(CREATE_RULESET, None, 0, 1)
    if version < 1:
        return False
    every = (REFER - 1) | (REFER if version > 1 else 0) | (TRUNCATE if version > 2 else 0)
    ruleset = syscall(CREATE_RULESET, every.to_bytes(8, sys.byteorder), 8, 0)
    if ruleset < 0:
        return False

    def allow(path: str, rights: int) -> None:
        try:
            handle = os.open(path, O_PATH)
        except OSError:
            return
        rights &= every if stat.S_ISDIR(os.fstat(handle).st_mode) else every & OF_FILES
        rule = rights.to_bytes(8, sys.byteorder) + handle.to_bytes(4, sys.byteorder)
        syscall(ADD_RULE, ruleset, 1, rule, 0)
        os.close(handle)

    hidden = [os.path.realpath(directory) for directory in hidden]
    for path in {os.path.realpath(path) for path in readable(hidden) if os.path.exists(path)}:
        for part in around(path, hidden):
            allow(part, READ)
    for path in ("/dev/null", "/dev/zero", "/dev/full"):
        allow(path, READ_FILE | WRITE_FILE | TRUNCATE)
    # multiprocessing keeps its semaphores here.
    for path in around("/dev/shm", hidden) if os.path.isdir("/dev/shm") else []:
        allow(path, READ_FILE | WRITE_FILE | TRUNCATE | MAKE_REG | REMOVE_FILE)
    allow(run_dir, every)
    # The certificates of the egress proxy.
    allow(os.path.dirname(run_dir) + "/ca.pem", READ_FILE)

    flags = (ctypes.c_ulong(value) for value in (1, 0, 0, 0))
    done = libc.prctl(PR_SET_NO_NEW_PRIVS, *flags) == 0 and syscall(RESTRICT_SELF, ruleset, 0) == 0
    os.close(ruleset)
    # python3 on the PATH may be a version manager's shim, which is no longer readable.
    os.environ["PATH"] = os.path.dirname(sys.executable) + ":" + os.environ.get("PATH", os.defpath)
    return bool(done)
