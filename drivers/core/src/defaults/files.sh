# shellcheck shell=sh
# File operations for a target that has only a POSIX shell: `sh -c THIS sh OPERATION ARGUMENT...`.
#
# Every path is absolute, so none looks like an option. On failure, the last line on stderr ends in
# the C library's error message. Errors must come from utilities and not from redirections, since
# each shell words those differently.

fail() {
    printf ': %s\n' "$1" >&2
    exit 1
}

# Prints the mode in hexadecimal, the size, the time, the count of links, the inode and the owner.
describe() {
    case $ERRAND_OS in
    Darwin | *BSD) stat -f '%Xp %z %m %l %d:%i %u:%g' "$@" ;;
    *) stat -c '%f %s %Y %h %d:%i %u:%g' "$@" ;;
    esac
}

# Sets `about` to the description of the regular file $1.
need_regular() {
    about=$(describe -L "$1") || exit
    [ -d "$1" ] && fail 'Is a directory'
    [ -f "$1" ] || fail 'not regular'
}

need_readable() {
    need_regular "$1"
    [ -r "$1" ] || fail 'Permission denied'
}

is_taken() {
    [ -e "$1" ] || [ -L "$1" ]
}

# PATH OFFSET [LENGTH]
op_read() {
    need_readable "$1"
    exec <"$1"
    echo "$about"
    # Nothing is copied: this only moves the offset that the next program inherits.
    [ "$2" = 0 ] || dd bs=1 skip="$2" count=0 2>/dev/null || exit 0
    [ "${3-}" = 0 ] && exit 0
    [ "${3-}" ] && exec head -c "$3"
    exec cat
}

# PATH FIRST COUNT BYTES
op_range() {
    tail -n "+$2" "$1" | head -c "$4" | head -n "$3"
}

# PATH FIRST COUNT BYTES HEAD. Prints the totals and the head on one line, then the range.
op_lines() {
    need_readable "$1"
    totals=$(wc -l -c <"$1") || exit
    start=$(head -c "$5" "$1" | od -An -v -tx1 | tr -d ' \n')
    echo "$totals $(tail -c 1 "$1" | wc -l) $start"
    case $start in
    fffe* | feff*) ;;
    *) op_range "$@" ;;
    esac
}

# PATH
op_list() {
    describe -L "$1" >/dev/null || exit
    [ -d "$1" ] || fail 'Not a directory'
    { [ -r "$1" ] && cd "$1"; } || fail 'Permission denied'
    for name in * .[!.]* ..?*; do
        if is_taken "./$name"; then printf '%s\0' "$name"; fi
    done
}

# PATH
op_remove() {
    describe "$1" >/dev/null || exit
    [ ! -L "$1" ] && [ -L "${1%/}" ] && fail 'Not a directory'
    if [ -d "$1" ] && [ ! -L "$1" ]; then rmdir "$1"; else rm -f "$1"; fi
}

# Makes the directory $1 and its parents, and counts them in `made`.
make_dirs() {
    [ -d "$1/" ] && return
    # A write names a loop of links as such, as the other layers do.
    [ "$operation" = write ] && [ -L "$1" ] && follow "$1"
    is_taken "$1" && fail 'Not a directory'
    make_dirs "${1%/*}"
    if complaint=$(mkdir "$1" 2>&1); then
        made=$((made + 1)) deepest=$1
    else
        [ -d "$1" ] || fail "$complaint"
    fi
}

# Undoes an unfinished operation. Signals are ignored meanwhile, since EOF on stdin and a TERM often
# arrive together, and the second must not interrupt the cleanup.
clean_up() {
    trap '' EXIT HUP INT TERM PIPE
    if [ "$stage$recovery" ]; then
        rm -f ${noted:+"$scratch/overwriting-$$"} ${stage:+"$stage"} ${recovery:+"$recovery"} \
            ${noted:+"$scratch/draft-$$"}
    fi
    [ "$lock" ] && rmdir "$lock"
    while [ "$made" -gt 0 ] && rmdir "$deepest"; do
        made=$((made - 1)) deepest=${deepest%/*}
    done
} 2>/dev/null

begin() {
    made=0 stage='' recovery='' lock='' noted=''
    trap clean_up EXIT
    trap 'clean_up; exit 1' HUP INT TERM PIPE
}

finish() {
    count=$made made=0
    echo "$count"
}

# FROM TO SCRATCH NAME
op_rename() {
    describe "$1" >/dev/null || exit
    [ -d "$1" ] && [ ! -L "$1" ] && fail 'Is a directory'
    [ -f "$1" ] || [ -L "$1" ] || fail 'not regular'
    is_taken "$2" && fail 'File exists'
    begin
    make_dirs "${2%/*}"
    scratch=$3 stage=${2%/*}/$4
    note draft "$stage"
    # Between filesystems, a killed mv would leave half a file. A hard link fails in just that case.
    case $([ -L "$1" ] || ln "$1" "$stage" 2>&1) in
    *[Cc]ross-device*) cp -a "$1" "$stage" && mv -f "$stage" "$2" && rm -f "$1" ;;
    *) rm -f "$stage" && mv -f "$1" "$2" ;;
    esac || {
        # The copy must go if the original cannot.
        is_taken "$1" && recovery=$2
        exit 1
    }
    finish
}

# Sets `file` to where the links at $1 lead, whether or not anything is there.
follow() {
    file=$1 hops=0
    while [ -L "$file" ]; do
        hops=$((hops + 1))
        [ "$hops" -gt 40 ] && fail 'Too many levels of symbolic links'
        # The dot keeps a newline at the end of the name.
        link=$(readlink -n "$file" && echo .) || exit
        case $link in
        /*) file=${link%.} ;;
        *) file=${file%/*}/${link%.} ;;
        esac
    done
}

sha256() {
    if command -v sha256sum >/dev/null; then
        sha256sum
    elif command -v shasum >/dev/null; then
        shasum -a 256
    else
        fail 'no sha256sum'
    fi
}

# Locks out this connection's other writes between the condition check and the commit. The wait is
# bounded, since a holder that was killed never releases the lock.
take_lock() {
    tries=0
    until mkdir "$scratch/write.lock" 2>/dev/null; do
        tries=$((tries + 1))
        [ -d "$scratch/write.lock" ] || [ "$tries" -lt 5 ] || return 0
        [ "$tries" -lt 500 ] || break
        sleep 0.02 2>/dev/null || { sleep 1 && tries=$((tries + 50)); }
    done
    lock=$scratch/write.lock
}

check_condition() {
    case $condition in
    always | plain) ;;
    absent) if is_taken "$path"; then fail 'File exists'; fi ;;
    *)
        [ -f "$file" ] || fail changed
        [ -r "$file" ] || fail 'Permission denied'
        sum=$(sha256 <"$file") || exit
        [ "${sum%% *}" = "$condition" ] || fail changed
        ;;
    esac
}

# Gives the staged file the old one's owner, mode and attributes, and renames it into place.
replace() {
    [ "$links" = 1 ] && [ "$stage" = "$beside" ] || return
    # Only GNU's cp can carry extended attributes and access lists over.
    cp --attributes-only --preserve=mode,xattr "$file" "$stage"
    now=$(describe "$stage") || return
    [ "${now##* }" = "$owner" ] || chown "$owner" "$stage" || return
    chmod "$mode" "$stage" && mv -f "$stage" "$file"
} 2>/dev/null

# Notes the path $2 as a $1, for whoever cleans up if this shell is killed. See drafts.sh.
note() {
    noted=1
    ln -s "$2" "$scratch/$1-$$" 2>/dev/null
}

overwrite() {
    # BusyBox's `test -w` holds for root even on a read-only filesystem.
    tee -a "$file" </dev/null || exit
    recovery=${stage%.tmp}.old
    (umask 077 && cat "$file" >"$recovery") || exit
    note overwriting "$file"
    if ! cat "$stage" >"$file"; then
        rm -f "$stage"
        cat "$recovery" >"$file" && exit 1
        printf '%s' "$recovery"
        recovery=''
        fail 'half written'
    fi
    chmod "$mode" "$file" 2>/dev/null
}

# Makes the empty file $1.
create() {
    tee "$1" </dev/null
}

# PATH LENGTH MODE CONDITION SCRATCH NAME, with the content on stdin. The host has already checked
# the condition `plain`.
op_write() {
    path=$1 length=$2 mode=$3 condition=$4 scratch=$5 about=''
    [ "$condition" = absent ] && check_condition
    follow "$path"
    beside=${file%/*}/$6
    begin
    if [ -e "$file" ]; then
        need_regular "$file"
        [ -w "$file" ] || tee -a "$file" </dev/null || exit
        umask 077
        stage=$beside
        if ! create "$stage" 2>/dev/null; then
            stage=$scratch/$6
            create "$stage" || exit
        fi
    else
        case $condition in always | plain | absent) ;; *) fail changed ;; esac
        make_dirs "${path%/*}"
        # The host saw no file to check, but `..` after a new directory can lead to one.
        [ "$condition" = plain ] && [ -e "$file" ] && fail changed
        [ "$mode" ] && umask 077
        stage=$beside
        create "$stage" || exit
    fi
    note draft "$stage"
    cat >"$stage" || exit
    [ "$(wc -c <"$stage")" -eq "$length" ] || fail 'cut short'

    take_lock
    check_condition
    trap '' HUP INT TERM PIPE
    if [ "$about" ]; then
        # shellcheck disable=SC2086 # The description is to be split.
        set -- $about
        links=$4 owner=$6
        [ "$mode" ] || mode=$(printf %o $((0x$1 & 4095)))
        replace || overwrite
    else
        [ -z "$mode" ] || chmod "$mode" "$stage" || exit
        mv -f "$stage" "$file" || exit
    fi
    finish
}

operation=$1
shift
case $operation in
stat) describe "$@" ;;
read) op_read "$@" ;;
lines) op_lines "$@" ;;
range) op_range "$@" ;;
list) op_list "$@" ;;
remove) op_remove "$@" ;;
rename) op_rename "$@" ;;
write) op_write "$@" ;;
esac
