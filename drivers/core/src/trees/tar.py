"""Packs the working directory to stdout, or unpacks the host's archive from stdin into it."""

import sys
import tarfile
from typing import Optional


def unless_stage(entry: tarfile.TarInfo) -> Optional[tarfile.TarInfo]:
    return None if entry.name.endswith("/" + sys.argv[2]) else entry


def main() -> None:
    if sys.argv[1] == "pack":
        with tarfile.open(fileobj=sys.stdout.buffer, mode="w|") as archive:
            archive.add(".", filter=unless_stage)
    else:
        with tarfile.open(fileobj=sys.stdin.buffer, mode="r|") as archive:
            # The host made the archive, and wants its modes and links as they are, but not its
            # owners. Older versions have neither setting, and filter nothing.
            vars(archive).update(extraction_filter=lambda entry, _: entry, chown=lambda *_, **__: 0)
            archive.errorlevel = 2
            archive.extractall()


if __name__ == "__main__":
    try:
        main()
    except (OSError, tarfile.TarError) as error:
        sys.exit(str(getattr(error, "strerror", None) or error))
