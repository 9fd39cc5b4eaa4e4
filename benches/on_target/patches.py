"""Finds the files that hold the marker, advances it in each, and prints how many changed."""

from hermes_tools import patch, search_files

TURN, PROJECT = 0, ""
old, new = f"marker_{TURN}_", f"marker_{TURN + 1}_"
files = search_files(old, path=PROJECT, output_mode="files_only")["files"]
print(sum(patch(path, old, new)["success"] for path in files))
