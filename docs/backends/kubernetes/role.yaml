# All that errand needs in the namespace of its sandboxes.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: errand
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: errand
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [create, get, list, watch, delete]
  # An exec over WebSocket is a GET. Newer servers ask for `create` as well.
  - apiGroups: [""]
    resources: [pods/exec]
    verbs: [get, create]
  # Optional: says why a pod is stuck, such as on a volume that cannot be mounted.
  - apiGroups: [""]
    resources: [events]
    verbs: [list]
  # Optional: without claims, a persistent sandbox's files go with its pod.
  - apiGroups: [""]
    resources: [persistentvolumeclaims]
    verbs: [create, get, list, delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: errand
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: errand
subjects:
  - kind: ServiceAccount
    name: errand
