"""Keeps the persistent interpreter's imports in step with the disk, or says that they are not."""

import contextlib
import os
import site
import sys
from importlib.machinery import SourceFileLoader
from typing import Any

from _errand_run import RUN_DIR

STANDARD_LIBRARY = os.path.dirname(os.__file__) + "/"


def stamp(path: str) -> "tuple[int, int] | None":
    try:
        about = os.stat(path)
    except OSError:
        return None
    return about.st_mtime_ns, about.st_size


class Imports:
    def __init__(self) -> None:
        # For each source file that was imported, its module's name and its stamp at that time.
        self.loaded: "dict[str, tuple[str, object]]" = {}
        self.path_files = self.find_path_files()
        get_code = SourceFileLoader.get_code

        def noting_get_code(loader: SourceFileLoader, name: str) -> Any:
            path = loader.path
            is_standard = path.startswith(STANDARD_LIBRARY) and "-packages/" not in path
            if not is_standard and not path.startswith(RUN_DIR):
                self.loaded[path] = name, stamp(path)
            return get_code(loader, name)

        setattr(SourceFileLoader, "get_code", noting_get_code)  # noqa: B010

    def sites(self) -> "list[str]":
        user = [site.getusersitepackages()] if site.ENABLE_USER_SITE else []
        # The `site` of an old virtualenv lacks this function.
        return [*user, *getattr(site, "getsitepackages", list)()]

    def find_path_files(self) -> "set[tuple[str, str]]":
        found: "set[tuple[str, str]]" = set()
        for directory in self.sites():
            with contextlib.suppress(OSError):
                found.update((directory, it) for it in os.listdir(directory) if it.endswith(".pth"))
        return found

    def find_new_packages(self) -> None:
        """Python looks only at its start for the directory that a first `pip install --user` makes,
        and for the `.pth` file of a `pip install -e`."""
        sites = self.sites()
        for rank, directory in enumerate(sites):
            if directory not in sys.path and os.path.isdir(directory):
                later = [sys.path.index(it) for it in sites[rank + 1 :] if it in sys.path]
                sys.path.insert(min(later, default=len(sys.path)), directory)
        earlier, self.path_files = self.path_files, self.find_path_files()
        for directory, name in sorted(self.path_files - earlier):
            site.addpackage(directory, name, None)

    def take_changed(self) -> "list[str]":
        """The modules whose files have changed since they were imported, once for each change."""
        changed = []
        for path, (name, old) in list(self.loaded.items()):
            new = stamp(path)
            if new != old:
                self.loaded[path] = name, new
                changed += [name] if name in sys.modules else []
        return changed
