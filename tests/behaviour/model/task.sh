# shellcheck shell=sh
# Makes the project of task.json: Python's own textwrap, and a test that it fails.
set -e
rm -rf .git ./*
cp "$(python3 -c 'import textwrap; print(textwrap.__file__)')" wrap.py
cat >test_wrap.py <<'END'
import unittest

import wrap


class Shorten(unittest.TestCase):
    def test_the_placeholder_is_three_dots(self):
        self.assertEqual(wrap.shorten("Hello there, world", 15), "Hello there,...")
END
git init -q
git add .
git -c user.name=t -c user.email=t@test -c commit.gpgsign=false commit -qm 'Add wrap'
