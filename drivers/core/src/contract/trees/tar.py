"""Packs the working directory to stdout, or unpacks the host's archive from stdin into it."""

import sys
import tarfile


def main() -> None:
    if sys.argv[1] == "pack":
        with tarfile.open(fileobj=sys.stdout.buffer, mode="w|") as archive:
            archive.add(".")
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
        parts = (getattr(error, "filename", None), getattr(error, "strerror", None) or error)
        sys.exit(": ".join(["tar"] + [str(part) for part in parts if part]))
