# shellcheck shell=sh
# Prints how many processes the kernel has killed in this cgroup for lack of memory. It forks nothing.
while IFS=: read -r _ controllers path; do
    case ,$controllers, in
    ,,) top=/sys/fs/cgroup file=memory.events ;;
    *,memory,*) top=/sys/fs/cgroup/memory file=memory.oom_control ;;
    *) continue ;;
    esac
    # A container may have its own cgroup mounted at the top.
    [ -r "$top$path/$file" ] || path=
    while read -r name count; do
        [ "$name" = oom_kill ] && printf %s "$count" && exit
    done <"$top$path/$file"
done </proc/self/cgroup
