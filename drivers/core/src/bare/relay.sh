# shellcheck shell=sh disable=SC2154
# Serves a mailbox's files, on a channel of its own. The host sets `nonce`, `run_dir`, `most` and
# `own`, which is a private directory, and later sends a call of `give` for each reply.
#
# The caller may plant anything in `rpc/`. So a file is moved or linked into `own` before it is
# examined, and a reply is made there and then moved in.

# Sends each request that the bell announces, followed by a record with its name.
take() {
    while read -r name; do
        case $name in '' | *[!0-9-]*) continue ;; esac
        [ "${#name}" -le 64 ] && { [ -e "./$name.req" ] || [ -L "./$name.req" ]; } || continue
        request=$own/$name.req
        mv -f "./$name.req" "$own" || continue
        if [ -f "$request" ] && [ ! -L "$request" ]; then
            head -c "$most" "$request"
        fi
        printf '\036%s%s\n' "$nonce" "$name"
        # The caller reuses its name, so the next request takes this one's place.
        [ -f "$request" ] || rm -rf "$request"
    done
}

# NAME. Publishes the reply that the host has written, and wakes the caller.
give() {
    mv -f "$own/$1.res" .
    [ -p "$own/$1.wake" ] || ln -P "./$1.wake" "$own" || ln "./$1.wake" "$own"
    if [ -p "$own/$1.wake" ] && [ ! -L "$own/$1.wake" ]; then
        printf ! 1<>"$own/$1.wake"
    fi
}

main() {
    umask 077
    mkdir "$own" "$run_dir/rpc" && cd "$run_dir/rpc" && mkfifo bell || exit
    exec 3<>bell 2>/dev/null
    printf '\036%sready\n' "$nonce"
    take <&3 &
    trap 'kill "$!"' EXIT
}
