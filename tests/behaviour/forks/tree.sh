#!/bin/sh
# Usage: tree.sh make|show DIRECTORY... It fills each directory with all kinds of file, or prints
# their content, modes, owners and times.
action=$1
shift
for top; do
    if [ "$action" = show ]; then
        cd "$top/tree" || exit
        find . -printf "$top/%p %y %m %U:%G %Ts %l\n" -type f -printf "$top/%p %s %n\n" | LC_ALL=C sort
        find . -type f -size -9M -exec md5sum {} + | LC_ALL=C sort
        continue
    fi
    mkdir -p "$top/tree/.git" "$top/tree/node_modules/x" "$top/tree/empty" && cd "$top/tree" || exit
    head -c 3000000 /dev/urandom >node_modules/x/large.so
    echo a >'a b' && ln 'a b' .git/hard && ln -s ../nowhere link && mkfifo fifo
    echo b >"$(printf 'not\377text')" && echo c >owned && echo d >setuid
    chown 1000:42 owned empty 2>/dev/null
    chown -h 7:7 link 2>/dev/null
    chmod 4755 setuid && chmod 1770 empty && chmod 400 owned && chmod 555 node_modules/x
    touch -h -d '2001-02-03 04:05:06' owned link empty . || exit
done
