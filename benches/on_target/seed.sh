#!/bin/sh
# Makes the project that the workloads use: 20 files of 200 lines, half of them with a marker.
mkdir project && awk 'BEGIN {
    for (file = 0; file < 20; file++)
        for (line = 0; line < 200; line++) {
            text = sprintf("file %02d line %03d of the sample, with words", file, line)
            print (file % 2 && line == 100 ? "the marker_0_ is here" : text) >("project/" file ".txt")
        }
}'
