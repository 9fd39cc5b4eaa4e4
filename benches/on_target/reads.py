"""Reads the project's 20 files, and prints how many came whole."""

from hermes_tools import read_file

TURN, PROJECT = 0, ""
pages = [read_file(f"{PROJECT}/{number}.txt", limit=200 + TURN)["content"] for number in range(20)]
print(sum(f"200|file {number:02} line 199" in page for number, page in enumerate(pages)))
