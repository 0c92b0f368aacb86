# What one namespace may hold at once, over all nodes. Requests beyond it wait; nothing is evicted.
#
# An admin applies it with `kubectl apply -n TEAM`. The team's own edit and admin roles cannot change it.
apiVersion: gpulease.io/v1alpha1
kind: GPUQuota
metadata:
  name: team
spec:
  memory: 120Gi
  leases: 8
