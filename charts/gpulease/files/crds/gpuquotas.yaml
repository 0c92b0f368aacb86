# Written by `make manifests` from the structs in core/gpulease/model. Do not edit.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: gpuquotas.gpulease.io
spec:
  group: gpulease.io
  scope: Namespaced
  names:
    kind: GPUQuota
    listKind: GPUQuotaList
    plural: gpuquotas
    singular: gpuquota
    shortNames:
    - gq
    categories:
    - gpu
  versions:
  - name: v1alpha1
    served: true
    storage: true
    subresources:
      status: {}
    additionalPrinterColumns:
    - name: Memory
      type: string
      jsonPath: .spec.memory
    - name: Used MiB
      type: integer
      jsonPath: .status.usedMiB
    - name: Leases
      type: integer
      jsonPath: .spec.leases
    - name: Used leases
      type: integer
      jsonPath: .status.usedLeases
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
    schema:
      openAPIV3Schema:
        description: Limits the GPU memory and the number of leases in a namespace. All quotas in a namespace apply.
        type: object
        required:
        - spec
        properties:
          spec:
            description: The limits. Lowering one stops new grants and evicts nothing.
            type: object
            properties:
              memory:
                description: GPU memory over all cards, such as 80Gi, spelled as on a pod; 0 allows none.
                x-kubernetes-int-or-string: true
                maxLength: 24
              leases:
                description: How many pods and reservations may hold GPUs at once; 0 allows none.
                type: integer
                minimum: 0
              preemptWithin:
                description: When it is full, its holders that have yielded or have a lower priority give way.
                type: boolean
            x-kubernetes-validations:
            - rule: has(self.memory) || has(self.leases)
              message: set memory, leases or both
          status:
            description: What is charged. Written by gpulease.
            type: object
            x-kubernetes-preserve-unknown-fields: true
            properties:
              requires:
                description: Features that a process must know before it may write this object. One that lacks any sets the
                  object aside.
                type: array
                x-kubernetes-list-type: atomic
                items:
                  type: string
              charges:
                description: MiB by grant id.
                type: object
                x-kubernetes-map-type: atomic
                additionalProperties:
                  type: integer
              swept:
                description: Whether the grants older than this quota are counted. Until then it admits nothing.
                type: boolean
              amendmentId:
                description: The last resize that was charged. Writing it keeps a sweep from undoing that.
                type: string
              usedMiB:
                description: The sum of the charges.
                type: integer
              usedLeases:
                description: The number of charges.
                type: integer
