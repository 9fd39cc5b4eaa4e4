# shellcheck shell=sh
# In a mount namespace of its own: writes with the errand at $1 to a small disk that the script $2
# has filled, and to a file that is a mount point. Prints the results, and then what is left.
errand=$1

write() {
    content=$(head -c "$2" /dev/zero | tr '\0' x)
    printf '{"path": "%s", "content": "%s"}' "$1" "$content" | "$errand" call write_file - | tr -d '\n'
    echo
}

mkdir small
echo old old >source
: >mounted
mount -t tmpfs -o size=1m none small && mount --bind source mounted || exit
(cd small && sh -c "$2")
write small/plain 307200
write small/new/f 307200
write small/linked 61440
write mounted 3
echo --
cd small || exit
find . -mindepth 1 | cut -c3- | sort | xargs
cat plain linked hard ../source
