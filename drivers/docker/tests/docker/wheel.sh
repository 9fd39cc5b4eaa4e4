#!/bin/sh
# Packs a wheel that installs the command `greet`.
info=greet-1.dist-info
mkdir "$info"
echo 'def main(): print("hello")' >greet.py
printf 'Metadata-Version: 2.1\nName: greet\nVersion: 1\n' >"$info/METADATA"
printf 'Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n' >"$info/WHEEL"
printf '[console_scripts]\ngreet = greet:main\n' >"$info/entry_points.txt"
: >"$info/RECORD"
python3 -m zipfile -c greet-1-py3-none-any.whl greet.py "$info"
