"""Copies the Python that runs this to the directory in argv, where it runs in any other image.

bin/python3    a wrapper that starts it through its own loader; made last
libexec/python the program
lib/system/    the loader, and the libraries that the program and its modules need
lib/...        the standard library and the packages, as under its prefix
"""

import fcntl
import glob
import os
import re
import shutil
import ssl
import sys
from subprocess import DEVNULL, PIPE, STDOUT, run

HERE = sys.argv[1]
WRAPPER, SYSTEM = HERE + "/bin/python3", HERE + "/lib/system"
STANDARD = os.path.dirname(os.__file__)
UNWANTED = re.compile("(test|idlelib|tkinter|turtledemo|config-.*)$")
# The C library opens these by itself: to end a thread, and to look up a name.
UNLISTED = ["libgcc_s.so.1", "libnss_files.so.2", "libnss_dns.so.2", "libresolv.so.2"]
# The copy is read-only later, so this is the one chance to write these modules' bytecode.
TRIAL = """
import argparse, asyncio, base64, concurrent.futures.thread, csv, datetime, hashlib, json, pathlib
import pty, queue, random, shlex, shutil, site, tarfile, tempfile, traceback, urllib.request
print(site.getsitepackages()[0])
"""


def copy(source: str, destination: str) -> None:
    """Bytecode stays valid, since the time is kept."""
    os.makedirs(os.path.dirname(destination), exist_ok=True)
    shutil.copy2(source, destination)
    os.chmod(destination, 0o755 if os.access(source, os.X_OK) else 0o644)


def copy_modules(places: "dict[str, str]") -> "list[str]":
    """Gives the shared objects among them."""
    shared, seen = [], set()
    for root, destination in places.items():
        for directory, inner, files in os.walk(root, followlinks=True):
            if directory == STANDARD:
                inner[:] = [name for name in inner if not UNWANTED.match(name)]
            if os.path.realpath(directory) in seen:
                inner[:], files = [], []
            seen.add(os.path.realpath(directory))
            for path in filter(os.path.isfile, (f"{directory}/{name}" for name in files)):
                copy(path, destination + path[len(root) :])
                shared += [path] if path.endswith(".so") else []
    return shared


def copy_libraries(programs: "list[str]", copied: "tuple[str, ...]") -> str:
    """Gives the words that start a program with them, which are none if this one is static."""
    with open("/proc/self/maps") as maps:
        loaders = re.findall(r"/\S*/ld[-.6][^/\s]*$", maps.read(), re.M)
    if not loaders:
        return ""
    needed = {"loader": loaders[0]}
    for program in programs:
        listing = run([loaders[0], "--list", program], stdout=PIPE, stderr=DEVNULL).stdout
        for name, path in re.findall(r"([^/\s]+) => (/\S+)", os.fsdecode(listing)):
            if not os.path.realpath(path).startswith(copied):
                needed.setdefault(name, path)
    near = os.path.dirname(needed.get("libc.so.6", loaders[0]))
    for name in UNLISTED:
        for path in glob.glob(f"{near}/{name}") + glob.glob(f"/usr{near}/{name}"):
            needed.setdefault(name, path)
    for name, path in needed.items():
        copy(path, f"{SYSTEM}/{name}")
    return f"{SYSTEM}/loader --library-path {SYSTEM} --argv0 {WRAPPER}"


def lend() -> None:
    for name in os.listdir(HERE):
        if os.path.isdir(f"{HERE}/{name}") and name != "lost+found":
            shutil.rmtree(f"{HERE}/{name}")
    prefix = sys.base_prefix.rstrip("/") + "/"
    roots = [path for path in sys.path if os.path.isdir(path)]
    places = {root: f"{HERE}/{root[len(prefix) :]}" for root in roots if root.startswith(prefix)}
    # Those of a venv, say.
    others = {root: f"{HERE}/lib/more{root}" for root in roots if root not in places}
    program = os.path.realpath(sys.executable)
    copy(program, HERE + "/libexec/python")
    copied = tuple(os.path.realpath(root) + "/" for root in roots)
    start = copy_libraries([program, *copy_modules({**places, **others})], copied)

    os.mkdir(HERE + "/bin")
    with open(WRAPPER + ".new", "w") as file:
        file.write(f'#!/bin/sh\nexec {start} {HERE}/libexec/python "$@"\n')
    os.chmod(WRAPPER + ".new", 0o755)
    argv = [*start.split(), HERE + "/libexec/python", "-I", "-c", TRIAL]
    trial = run(argv, stdout=PIPE, stderr=STDOUT, env={})
    said = os.fsdecode(trial.stdout).strip()
    if trial.returncode or not said.startswith(HERE):
        sys.exit(f"its Python does not run from another directory: {said[-300:]}")

    lines = list(others.values())
    trusted = ssl.get_default_verify_paths()
    bundle = trusted.cafile or f"{trusted.capath}/ca-certificates.crt"
    if os.path.isfile(bundle):
        copy(bundle, HERE + "/lib/certificates.pem")
        own = f"os.path.exists({bundle!r})"
        lent = f"os.environ.setdefault('SSL_CERT_FILE', '{HERE}/lib/certificates.pem')"
        lines.append(f"import os; {own} or {lent}")
    os.makedirs(said, exist_ok=True)
    with open(said + "/errand.pth", "w") as file:
        file.write("\n".join(lines))
    os.rename(WRAPPER + ".new", WRAPPER)


os.umask(0o022)
# Sessions that start together take turns, and all but the first find the work done.
fcntl.flock(os.open(HERE, os.O_RDONLY), fcntl.LOCK_EX)
if not os.path.exists(WRAPPER):
    lend()
print("errand: the Python is lent")
