#!/usr/bin/env bash
# Installs the programs of the single-node cluster that scripts/kubernetes/cluster runs.
set -euo pipefail
# shellcheck source=scripts/needs.sh
. "$(dirname "$0")/../needs.sh"

[ -z "${ERRAND_TEST_NO_CLUSTER:-}" ] || exit 0
if [ "$(id -u)" != 0 ] || [ ! -d /sys/fs/cgroup/cpuset ]; then
    give_up "The test cluster needs root, on Linux with cgroup v1."
fi
# Docker's own packages bring a containerd and a runc that conflict with Debian's.
have containerd || need_apt containerd
have runc || need_apt runc
need_apt iproute2 openssl socat
need_conda kubernetes kubernetes-server=1.34.3 kubernetes-client=1.34.3 etcd=3.4.16 cni-plugins=1.3.0
