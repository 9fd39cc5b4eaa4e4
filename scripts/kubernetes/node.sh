#!/usr/bin/env bash
# The cluster's one node: the first process of new PID, mount, IPC and UTS namespaces.
# Usage: node.sh DIR CACHE CGROUP PORT
set -euo pipefail
dir=$1 cache=$2 cgroup=$3 port=$4
address=10.250.0.1
# Anywhere else, the mounts below would be the host's.
[ $$ = 1 ] || { echo "Start this through scripts/kubernetes/cluster." >&2 && exit 2; }
cd "$dir"

# The node has a network of its own. The one way in is a loopback port of the host, relayed
# through a Unix socket. A block must fit in that socket's buffer, or the two relays can deadlock,
# each writing to the other.
if [ "${5:-}" != inside ]; then
    socat -b 65536 -t 5 "TCP-LISTEN:$port,bind=127.0.0.1,fork,reuseaddr,nodelay,backlog=512" \
        UNIX-CONNECT:api.sock &
    exec unshare --net "$0" "$@" inside
fi

# Keeps the node's writes off the host. Sysctls other than the network's are the whole machine's, so
# they are read-only here, and the kubelet gets plain files in place of those that it insists on.
isolate() {
    local setting file
    hostname node
    mkdir -p var/lib var/log sysctl log
    mount -t tmpfs tmpfs /run
    mount --bind var/lib /var/lib
    mount --bind var/log /var/log
    for file in /proc/sys/*; do
        [ "$file" = /proc/sys/net ] || mount --bind --read-only "$file" "$file"
    done
    for setting in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
        kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
        file=${setting%=*}
        echo "${setting#*=}" >"sysctl/${file##*/}"
        mount --bind "sysctl/${file##*/}" "/proc/sys/$file"
    done
    mount --make-rshared /
    ip link set lo up
    ip link add node type bridge
    ip address add "$address/24" dev node
    ip link set node up
}

# certify NAME SUBJECT EXTENSION
certify() {
    local signer=()
    [ "$1" = ca ] || signer=(-CA ca.crt -CAkey ca.key -addext 'basicConstraints=CA:FALSE')
    openssl req -x509 -days 2 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 "${signer[@]}" \
        -subj "$2" -addext "$3" -keyout "$1.key" -out "$1.crt" 2>/dev/null
}

# print_kubeconfig PORT
print_kubeconfig() {
    cat <<END
apiVersion: v1
kind: Config
current-context: admin
clusters: [{name: test, cluster: {server: "https://127.0.0.1:$1", certificate-authority: "$dir/ca.crt"}}]
users: [{name: admin, user: {client-certificate: "$dir/admin.crt", client-key: "$dir/admin.key"}}]
contexts: [{name: admin, context: {cluster: test, user: admin}}]
END
}

configure() {
    certify ca /CN=errand-test keyUsage=keyCertSign
    certify server /CN=node "subjectAltName=IP:127.0.0.1,IP:$address"
    certify admin /O=system:masters/CN=admin extendedKeyUsage=clientAuth
    openssl ecparam -genkey -name prime256v1 -noout -out tokens.key
    print_kubeconfig "$port" >kubeconfig
    print_kubeconfig 6443 >inside.kubeconfig
    # Tests count the requests of their accounts.
    cat >audit.yaml <<END
apiVersion: audit.k8s.io/v1
kind: Policy
omitStages: [ResponseStarted, ResponseComplete]
rules: [{level: Metadata, userGroups: ["system:serviceaccounts"]}]
END
    mkdir cni
    cat >cni/pods.conflist <<END
{"cniVersion": "1.0.0", "name": "pods", "plugins": [{"type": "bridge", "bridge": "pods",
 "isGateway": true, "ipam": {"type": "host-local", "subnet": "10.250.1.0/24"}}]}
END
    cat >containerd.toml <<END
version = 2
root = "$dir/containerd"
disabled_plugins = ["io.containerd.internal.v1.opt", "io.containerd.snapshotter.v1.aufs",
  "io.containerd.snapshotter.v1.btrfs", "io.containerd.snapshotter.v1.devmapper",
  "io.containerd.snapshotter.v1.zfs"]
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "localhost/errand-test:pause"
disable_apparmor = true
restrict_oom_score_adj = true
stream_server_address = "127.0.0.1"
cni = {bin_dir = "$cache/kubernetes/lib/cni", conf_dir = "$dir/cni"}
END
    cat >kubelet.yaml <<END
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
address: $address
tlsCertFile: $dir/server.crt
tlsPrivateKeyFile: $dir/server.key
authentication: {anonymous: {enabled: false}, x509: {clientCAFile: $dir/ca.crt}}
containerRuntimeEndpoint: unix:///run/containerd/containerd.sock
cgroupDriver: cgroupfs
cgroupRoot: /$cgroup
failCgroupV1: false
failSwapOn: false
oomScoreAdj: 0
maxOpenFiles: $(ulimit -Hn)
makeIPTablesUtilChains: false
resolvConf: ""
volumePluginDir: $dir/plugins
# However full the host's disk is, no pod is evicted and no image is collected.
evictionHard: {memory.available: 100Mi}
imageGCHighThresholdPercent: 100
imageGCLowThresholdPercent: 99
END
}

# start PROGRAM ARGUMENT...
start() {
    "$@" >"log/$1" 2>&1 &
}

await() {
    until "$@" >/dev/null 2>&1; do sleep 1; done
}

is_untainted() {
    [ -z "$(kubectl get node/node --output=jsonpath='{.spec.taints}')" ]
}

# import TAG ROOT_FILESYSTEM: makes it the image localhost/errand-test:TAG.
import() {
    mkdir "image-$1"
    ln -s "$cache/$2.tar" "image-$1/layer.tar"
    cat >"image-$1/config.json" <<END
{"os": "linux", "architecture": "$(uname -m | sed 's/x86_64/amd64/; s/aarch64/arm64/')",
 "config": {"Cmd": ["sleep", "999999"], "Env": ["PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"]},
 "rootfs": {"type": "layers", "diff_ids": ["sha256:$(openssl sha256 -r "$cache/$2.tar" | cut -c-64)"]},
 "author": "$1"}
END
    echo "[{\"RepoTags\": [\"localhost/errand-test:$1\"], \"Config\": \"config.json\",
        \"Layers\": [\"layer.tar\"]}]" >"image-$1/manifest.json"
    tar -C "image-$1" -ch manifest.json config.json layer.tar | ctr -n k8s.io images import -
}

isolate
configure
export KUBECONFIG=$dir/inside.kubeconfig
start socat -b 65536 -t 5 UNIX-LISTEN:api.sock,fork,backlog=512 TCP:127.0.0.1:6443,nodelay
start containerd --config containerd.toml
start etcd --data-dir /run/etcd
start kube-apiserver --etcd-servers=http://127.0.0.1:2379 --advertise-address="$address" \
    --service-cluster-ip-range=10.250.2.0/24 --authorization-mode=RBAC --client-ca-file=ca.crt \
    --tls-cert-file=server.crt --tls-private-key-file=server.key \
    --service-account-issuer=https://errand.test --service-account-key-file=tokens.key \
    --service-account-signing-key-file=tokens.key --kubelet-preferred-address-types=InternalIP \
    --kubelet-certificate-authority=ca.crt --kubelet-client-certificate=admin.crt \
    --kubelet-client-key=admin.key --audit-policy-file=audit.yaml --audit-log-path=audit.log
await ctr version
import pause busybox
import busybox busybox
import debian debian
for image in "$cache"/*.image; do
    [ ! -e "$image" ] || ctr -n k8s.io images import "$image"
done
await kubectl get --raw /readyz
start kube-controller-manager --kubeconfig="$KUBECONFIG" --leader-elect=false --secure-port=0 \
    --root-ca-file=ca.crt --service-account-private-key-file=tokens.key \
    --flex-volume-plugin-dir="$dir/plugins"
start kube-scheduler --kubeconfig="$KUBECONFIG" --leader-elect=false --secure-port=0
start kubelet --kubeconfig="$KUBECONFIG" --config=kubelet.yaml --node-ip="$address" \
    --root-dir="$dir/kubelet" --cert-dir="$dir/kubelet"
await kubectl wait --for=condition=Ready node/node
await is_untainted
await kubectl get serviceaccount default
echo "$port" >ready
wait
