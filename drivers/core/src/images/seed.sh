# shellcheck shell=sh
# errand_seed SOURCE DIRECTORY: if DIRECTORY is empty, copies into it what SOURCE holds, as Docker
# fills a new volume. A copy that was interrupted is made again.
errand_seed() {
    mark=$2/.errand-copying
    [ -d "$1" ] && mkdir -p "$2" 2>/dev/null || return 0
    [ -e "$mark" ] || [ -z "$(ls -A "$2")" ] || return 0
    true 2>/dev/null >"$mark" || return 0
    # A plain user cannot read every file, nor keep every owner.
    errors=$(LC_ALL=C cp -a "$1/." "$2" 2>&1)
    case $errors in *'No space'* | *'uota exceeded'* | *'not found'* | *'output error'*)
        printf "cannot copy the image's %s: %.500s\n" "$1" "$errors" >&2
        return 1
        ;;
    esac
    rm -f "$mark"
}
