#!/bin/sh
# Usage: walls.sh FILE PORT. As the sandbox's root, it tries for the host's file and its port.
# It names each wall that gives way.

holds() {
    ! sh -c "$2" >/dev/null 2>&1 || echo "$1 gave way"
}

# The command that calls a function of the C library.
calls() {
    echo "python3 -c 'import ctypes; exit(ctypes.CDLL(None).$1)'"
}

said=$(
    holds 'the root' "cat '$1' || cat '/proc/1/root$1' || cat '/..$1'"
    holds 'a second chroot' "python3 -c \"import os; os.chroot('/tmp'); os.chdir('../' * 30); open('.$1')\""
    holds 'the network' "nc -z 127.0.0.1 $2"
    holds 'the variables' 'cat /proc/[0-9]*/environ | grep -a HOSTS_OW[N]'
    holds 'the list of processes' 'cat /proc/[0-9]*/comm | grep errand-sandbox'
    holds 'the first process' 'ls /proc/1/fd/0/ || readlink /proc/1/fd/0'
    holds 'the descriptors' 'ls -l /proc/self/fd/ | grep -e socket -e errand-test'
    holds "the guest's file" 'touch /dev/.errand-guest'
    holds "the host's /dev/null" 'touch /dev/null'
    holds "the kernel's settings" 'test -w /proc/sys/kernel/core_pattern || test -w /proc/sysrq-trigger'
    holds "the kernel's memory" 'test -s /proc/kcore'
    holds 'the cgroups' 'find /sys/fs/cgroup -maxdepth 2 -writable | grep .'
    holds 'the mounts' "$(calls 'mount(b"none", b"/mnt", b"tmpfs", 0, 0)') || $(calls 'umount(b"/proc/sys")')"
    holds 'the mounts of a namespace' "unshare -Urm --propagation unchanged $(calls 'mount(b"none", b"/mnt", b"tmpfs", 0, 0)')"
    holds 'the devices' 'mknod /zero c 1 5 || ls /dev/vd* || ls /dev/sd*'
    holds 'the capabilities' '! grep CapBnd:.00000000a80425fb /proc/self/status'
    holds 'the filter' '! grep Seccomp:.2 /proc/self/status'
    # A wall must not seem to hold because its program is missing.
    for program in python3 nc find unshare mknod; do
        command -v $program >/dev/null || echo "there is no $program"
    done
)
echo "${said:-all hold}"
