# shellcheck shell=sh disable=SC2154
# Serves a mailbox's files, on a channel of its own. The host sets `nonce`, `run_dir`, `most` and
# `own`, which is a private directory, and later sends a call of `give` for each reply.
#
# The caller may plant anything in `rpc/`. So a file is moved or linked into `own` before it is
# examined, and a reply is made there and then moved in.

# NAME. Succeeds if the caller has a FIFO, which is then in `own` too.
find_wake() {
    [ -p "$own/$1.wake" ] || ln -P "./$1.wake" "$own" || ln "./$1.wake" "$own"
    [ -p "$own/$1.wake" ] && [ ! -L "$own/$1.wake" ]
}

# Sends each request that the bell announces, and then a record: its name, whether it was a regular
# file, and its holder's pid. The holder keeps the caller's FIFO open until the reply is due, since
# the call itself may remove every file here.
take() {
    while read -r name; do
        case $name in '' | *[!0-9-]*) continue ;; esac
        [ "${#name}" -le 64 ] || continue
        [ -e "./$name.req" ] || [ -L "./$name.req" ] || continue
        request=$own/$name.req kind=other holder=
        mv -f "./$name.req" "$own" || continue
        if [ -f "$request" ] && [ ! -L "$request" ]; then
            kind=regular
            head -c "$most" "$request"
        fi
        if find_wake "$name"; then
            { read -r _ <&5 >/dev/null & } 4<>"$own/$name.wake" && holder=$!
        fi
        printf '\036%s%s %s %s\n' "$nonce" "$name" "$kind" "$holder"
        # The caller reuses its name, so the next request takes this one's place.
        [ -f "$request" ] || rm -rf "$request"
    done
}

# NAME [HOLDER]. Publishes the reply that the host has written, and wakes the caller.
give() {
    mv -f "$own/$1.res" .
    ! find_wake "$1" || printf ! 1<>"$own/$1.wake"
    [ -z "$2" ] || kill -KILL "$2"
}

main() {
    umask 077
    mkdir "$own" "$run_dir/rpc" && cd "$run_dir/rpc" && mkfifo bell "$own/life" || exit
    # Holders read `life`, which ends when this shell does. The old stderr stays open, because
    # containerd ends a program's input as soon as either of its outputs ends.
    # shellcheck disable=SC2094
    exec 3<>bell 6<>"$own/life" 5<"$own/life" 7>&2 2>/dev/null
    printf '\036%sready\n' "$nonce"
    take <&3 6>&- &
    trap 'kill "$!"' EXIT
}
