"""Makes a number of different files of 2 KB, a hundred to a directory, in `project`."""

import os
import sys

for number in range(int(sys.argv[1])):
    directory = f"project/{number // 1000}/{number // 100 % 10}"
    os.makedirs(directory, exist_ok=True)
    with open(f"{directory}/{number}.txt", "w") as file:
        file.write(f"{number:>15}\n" * 128)
