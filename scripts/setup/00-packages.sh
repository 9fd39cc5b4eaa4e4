#!/usr/bin/env bash
# Usage: 00-packages.sh [GROUP]...
# Lists the system packages that these groups of tests, or all, still need, and offers to install them.
set -euo pipefail
# shellcheck source=scripts/needs.sh
. "$(dirname "$0")/../needs.sh"

groups=" $* "
wanted=()
# A plain user's PATH lacks these.
PATH=$PATH:/usr/sbin:/sbin

# want GROUP PROGRAM [PACKAGE...]: by default, the package has the program's name.
want() {
    [[ $groups = '  ' || $groups = *" $1 "* ]] || return 0
    have "$2" || wanted+=("${@:$(($# > 2 ? 3 : 2))}")
}

python3 -c 'import ensurepip' 2>/dev/null || wanted+=(python3-venv)
# Without apt, the images are built in the Docker engine.
! have apt-get || want images mmdebstrap mmdebstrap debian-archive-keyring
want confined bwrap bubblewrap
want confined curl
want confined newuidmap uidmap
want confined openssl
want toolchains chromium
want toolchains gdb
want toolchains strace
want toolchains make
want toolchains setpriv util-linux
[[ $groups != '  ' && $groups != *' toolchains '* || -d /var/lib/extrausers ]] || wanted+=(libnss-extrausers)
want docker docker-registry
want docker socat
want docker openssl
# The tests use runc, since crun refuses hosts that mix both versions of cgroups.
want docker runc
want docker podman podman catatonit
want ssh ssh-agent openssh-client
want network ip iproute2
want network ssh openssh-client
want network wget
want network javac default-jdk-headless
want network mvn maven
want mcp git
want jobs nano
want web searx-run searx
want documents pdftotext poppler-utils
want cloud ip iproute2
want fuzz c++ g++
if can_run_a_cluster; then
    want kubernetes containerd
    want kubernetes runc
    want kubernetes ip iproute2
    want kubernetes openssl
    want kubernetes socat
fi

[ ${#wanted[@]} = 0 ] || need_apt "${wanted[@]}"
