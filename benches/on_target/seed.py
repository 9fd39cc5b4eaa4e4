"""Makes the project that the workloads use: 20 files of 200 lines, half of them with a marker."""

import os

os.mkdir("project")
for number in range(20):
    lines = [f"file {number:02} line {line:03} of the sample, with words\n" for line in range(200)]
    if number % 2:
        lines[100] = "the marker_0_ is here\n"
    with open(f"project/{number}.txt", "w") as file:
        file.writelines(lines)
