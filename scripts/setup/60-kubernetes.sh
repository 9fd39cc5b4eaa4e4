#!/usr/bin/env bash
# Installs the programs of the single-node cluster that scripts/kubernetes/cluster runs.
set -euo pipefail
# shellcheck source=scripts/needs.sh
. "$(dirname "$0")/../needs.sh"

[ -z "${ERRAND_TEST_NO_CLUSTER:-}" ] || exit 0
can_run_a_cluster || give_up "The test cluster needs root, on Linux with cgroup v1."
for program in containerd runc ip openssl socat; do
    have "$program" || give_up "The test cluster needs $program."
done
need_conda kubernetes kubernetes-server=1.34.3 kubernetes-client=1.34.3 etcd=3.4.16 cni-plugins=1.3.0
