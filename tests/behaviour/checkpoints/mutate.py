"""Makes random changes below the working directory. The arguments are a seed and their number."""

import os
import random
import shutil
import sys

dice = random.Random(int(sys.argv[1]))
NAMES = [b"a", b"b", b"c.txt", b"-rf", b"two words", b"line\nbreak", b"\xff\xfe", b'q"\\', b"*"]
NAMES += ["é".encode(), "e\u0301".encode(), b".hidden", b"x" * 255, b"tab\t", b"$(true)"]


def content():
    lines = [dice.choice([b"one\n", b"two\r\n", b"\r", b"\n", b"-- x\n"]) for _ in range(30)]
    noise = bytes(dice.getrandbits(8) for _ in range(dice.randrange(1, 300)))
    text = b"".join(lines)
    return dice.choice([b"", text, text + b"no end", noise, noise * 1000])


def clear(path):
    if os.path.isdir(path) and not os.path.islink(path):
        for parent, _, _ in os.walk(path):
            os.chmod(parent, 0o700)
        shutil.rmtree(path)
    elif os.path.lexists(path):
        os.unlink(path)


def make(path):
    clear(path)
    kind = dice.randrange(6)
    if kind == 0:
        os.symlink(dice.choice([b"..", b"/", b"nowhere", *NAMES]), path)
    elif kind < 3:
        os.mkdir(path)
    else:
        with open(path, "wb") as file:
            file.write(content())


def disguise(path):
    """Changes a byte, and keeps the size and the mtime."""
    about = os.stat(path)
    with open(path, "r+b") as file:
        data = bytearray(file.read())
        data[dice.randrange(len(data))] ^= 1
        file.seek(0)
        file.write(data)
    os.utime(path, ns=(about.st_atime_ns, about.st_mtime_ns))


def change():
    walked = sorted(os.walk(b"."))
    paths = sorted(os.path.join(at, name) for at, dirs, files in walked for name in dirs + files)
    real = [path for path in paths if not os.path.islink(path)]
    files = [path for path in real if os.path.isfile(path) and os.path.getsize(path)]
    new = os.path.join(dice.choice(walked)[0], dice.choice(NAMES))
    kind = dice.randrange(10) if files else 9
    if kind == 0:
        clear(dice.choice(paths))
    elif kind == 1:
        os.rename(dice.choice(paths), new)
    elif kind == 2:
        path = dice.choice(real)
        modes = [0o555, 0o700, 0o1777] if os.path.isdir(path) else [0o400, 0o666, 0o755]
        os.chmod(path, dice.choice(modes))
    elif kind == 3:
        make(dice.choice(paths))
    elif kind == 4:
        disguise(dice.choice(files))
    elif kind == 5:
        os.link(dice.choice(files), new)
    else:
        make(new)


left = int(sys.argv[2])
while left:
    try:
        change()
        left -= 1
    except OSError:
        continue
