# Two teams on a cluster of 8 A100s and 8 L4s. Whatever one leaves idle, the other may borrow until it is wanted back.
apiVersion: gpulease.io/v1alpha1
kind: GPUTeam
metadata:
  name: research
spec:
  namespaces: [research, research-dev]
  gpus:
    - {models: [A100], guaranteed: 4, limit: 6}
    - {guaranteed: 0.5}
  defaults: {ttl: 8h, yieldWhenIdle: 30m, park: true}
  maxTtl: 7d
---
apiVersion: gpulease.io/v1alpha1
kind: GPUTeam
metadata:
  name: serving
spec:
  namespaceSelector:
    matchLabels: {team: serving}
  gpus:
    - {models: [A100], guaranteed: 4}
    - {models: [L4], guaranteed: 6}
  weight: 2
