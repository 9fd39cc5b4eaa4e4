# Optional bounds for the namespace of the sandboxes. Adjust the figures.
apiVersion: v1
kind: ResourceQuota
metadata:
  name: errand
spec:
  hard:
    pods: "500"
    requests.cpu: "25"
    requests.memory: 64Gi
    requests.storage: 500Gi
---
# No traffic to or from a sandbox. errand still works: an exec goes through the kubelet.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: errand
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/managed-by: errand
  policyTypes: [Ingress, Egress]
