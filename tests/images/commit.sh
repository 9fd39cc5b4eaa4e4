#!/bin/sh
# Makes the working directory a repository with one commit.
set -eu
git init --quiet --initial-branch=main
git add --all
git -c user.name=errand -c user.email=errand@example.org commit --quiet --message=Start
