//! The driver's settings.

errand_core::define_keys! { ALL:
    KUBECONFIG = "terminal.kubernetes_kubeconfig", Path, "",
        "The kubeconfig file; by default `$KUBECONFIG`, then `~/.kube/config`, then the service account of the pod that errand runs in.";
    CONTEXT = "terminal.kubernetes_context", Text, "",
        "The kubeconfig's context; by default its current one.";
    NAMESPACE = "terminal.kubernetes_namespace", Text, "",
        "Where the pods go; by default the namespace of the context or of the service account.";
    IMAGE = "terminal.kubernetes_image", Text, "nikolaik/python-nodejs:python3.11-nodejs20",
        "The pod's image. It needs `sh` and the usual commands.";
    PULL_SECRETS = "terminal.kubernetes_pull_secrets", List, "",
        "The names of Secrets with which to pull the image.";
    CPU_REQUEST = "terminal.kubernetes_cpu_request", Number, "0.05",
        "The cores that the scheduler sets aside for a pod. `container_cpu` is its limit.";
    MEMORY_REQUEST = "terminal.kubernetes_memory_request", Integer, "128",
        "The memory that the scheduler sets aside for a pod, in MB. `container_memory` is its limit.";
    RUNTIME_CLASS = "terminal.kubernetes_runtime_class", Text, "",
        "The pod's RuntimeClass, such as one for gVisor or Kata.";
    NODE_SELECTOR = "terminal.kubernetes_node_selector", Map, "",
        "Labels that the pod's node must have.";
    READ_ONLY_ROOT = "terminal.kubernetes_read_only_root", Flag, "true",
        "Whether all but the home, `/workspace` and the temp dirs is read-only. `apt` needs this off.";
    VOLUME_SIZE = "terminal.kubernetes_volume_size", Integer, "10240",
        "The size, in MB, of the volume claim that keeps a persistent sandbox's home and `/workspace`. With 0 they last only as long as the pod. If this is not set, a sandbox does without a claim that the cluster cannot give.";
    STORAGE_CLASS = "terminal.kubernetes_storage_class", Text, "",
        "The StorageClass of that claim; by default the cluster's.";
    POD_TEMPLATE = "terminal.kubernetes_pod_template", Tree, "",
        "`metadata` and `spec` to merge over errand's pod, whose container is named `sandbox`.";
    SCHEDULE_TIMEOUT = "terminal.kubernetes_schedule_seconds", Number, "15",
        "How long a pod may find no node. Raise it where an autoscaler adds nodes.";
    START_TIMEOUT = "terminal.kubernetes_start_seconds", Number, "300",
        "How long a pod may take to start once it has a node, with the pull of its image.";
    DEADLINE = "terminal.kubernetes_deadline_seconds", Number, "86400",
        "The age at which the cluster ends a pod, in use or not.";
}
