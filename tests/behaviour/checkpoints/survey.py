"""Prints, as JSON, what git itself and the filesystem say of the working directory.

`facts` has each file, ref, stash entry and staged path. `commits` are those that any repository can
reach, and `faults` is what `git fsck` complains of.
"""

import hashlib
import json
import os
import subprocess

facts, commits, faults = {}, set(), []


def git(directory, *words):
    argv = ["git", f"--git-dir={directory}", "--work-tree=.", *words]
    done = subprocess.run(argv, capture_output=True, text=True, check=False)
    if done.returncode:
        faults.append(f"{argv}: {done.stdout}{done.stderr}")
    return done.stdout.splitlines()


def worktree(directory):
    with open(f"{directory}/HEAD") as head:
        facts[f"HEAD {directory}"] = head.read()
    for line in git(directory, "ls-files", "--stage"):
        staged, path = line.split("\t")
        facts[f"index {directory} {path} {staged[-1]}"] = staged


def repository(directory):
    git(directory, "fsck", "--no-dangling")
    commits.update(git(directory, "rev-list", "--all", "--reflog"))
    for line in git(directory, "for-each-ref", "--format=%(refname) %(symref) %(objectname)"):
        name, symbolic, target = line.split(" ")
        if name == "refs/stash":
            for entry in git(directory, "reflog", "--format=%H", name):
                facts[f"stash {directory} {entry}"] = "there"
        else:
            facts[f"ref {directory} {name}"] = symbolic or target


for parent, dirs, files in os.walk("."):
    if "HEAD" in files and ("objects" in dirs or "commondir" in files):
        worktree(parent)
        if "objects" in dirs:
            repository(parent)
    elif ".git" not in parent.split("/"):
        for name in files:
            with open(f"{parent}/{name}", "rb") as file:
                digest = hashlib.md5(file.read()).hexdigest()
                facts[f"file {parent}/{name}"] = f"{os.fstat(file.fileno()).st_mode:o} {digest}"
    dirs[:] = [name for name in dirs if name not in ("objects", "logs", "refs")]

print(json.dumps({"facts": facts, "commits": sorted(commits), "faults": faults}))
