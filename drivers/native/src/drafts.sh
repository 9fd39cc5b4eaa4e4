# shellcheck shell=sh
# Undoes the writes whose writers were killed.
#
# A writer keeps two symbolic links in the scratch directory. `draft-ID` leads to its temporary file,
# or to the stage of a tree.
# `overwriting-ID` leads to a file that is half written, and whose old content is beside the draft.
# An ID that is a number is the writer's pid.

# SCRATCH [ID]
errand_undo() {
  for errand_note in "$1"/draft-${2:-*}; do
    errand_id=${errand_note##*-} errand_waits=0
    case $errand_id in *[!0-9]*) errand_waits=60 ;; esac
    while [ "$errand_waits" -lt 60 ] && [ -L "$errand_note" ] && kill -0 "$errand_id"; do
      errand_waits=$((errand_waits + 1))
      sleep 1
    done
    [ -L "$errand_note" ] || continue
    # The dot keeps a newline at the end of the name.
    errand_draft=$(readlink -n "$errand_note" && echo .) || continue
    case ${errand_draft##*/} in .errand-*.tmp.) ;; *) continue ;; esac
    errand_draft=${errand_draft%.tmp.}
    rm -rf "$errand_draft.tmp" || { chmod -R u+rwx "$errand_draft.tmp" && rm -rf "$errand_draft.tmp"; }
    rm -f "$errand_note"
    if [ -L "$1/overwriting-$errand_id" ] && [ -f "$errand_draft.old" ]; then
      cat "$errand_draft.old" >"$1/overwriting-$errand_id" || continue
    fi
    rm -f "$errand_draft.old" "$1/overwriting-$errand_id"
  done
} 2>/dev/null
