apiVersion: v2
name: gpulease
description: Share Kubernetes GPUs by memory, and never book a card twice
type: application
version: 0.1.0
appVersion: 0.1.0
# The admission policies need 1.30. "-0" admits the suffixes of managed clusters, such as 1.31.2-eks-7f9249a.
kubeVersion: ">=1.30.0-0"
keywords: [gpu, nvidia, scheduler, vram]
