# shellcheck shell=sh
# Makes real inputs from the system's Python: a large tree, and a small and a large text.
set -e
for copy in 1 2 3 4 5 6 7 8; do
    mkdir -p "tree/$copy"
    cp -r /usr/lib/python3* "tree/$copy"
done
find tree -name '*.py' -type f | sort | xargs cat | tr -cd '\n -~' >all
head -c 5000 all >small
head -c 5000000 all >large
echo | tee -a small >>large
sync
