# Written by `make manifests` from the structs in core/gpulease/model. Do not edit.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: gpuhistories.gpulease.io
spec:
  group: gpulease.io
  scope: Namespaced
  names:
    kind: GPUHistory
    listKind: GPUHistoryList
    plural: gpuhistories
    singular: gpuhistory
    shortNames:
    - gh
    categories:
    - gpu
  versions:
  - name: v1alpha1
    served: true
    storage: true
    additionalPrinterColumns:
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
    schema:
      openAPIV3Schema:
        description: How the namespace's leases ended in the last week, for `why`. It has 300 at most.
        type: object
        required:
        - spec
        properties:
          spec:
            description: The record. Written by gpulease.
            type: object
            properties:
              endings:
                description: The newest first.
                type: array
                items:
                  type: object
                  required:
                  - holder
                  - endedAt
                  - reason
                  properties:
                    holder:
                      description: The pod or the reservation.
                      type: object
                      required:
                      - kind
                      - namespace
                      - name
                      - uid
                      properties:
                        kind:
                          description: Pod or GPULease.
                          type: string
                        namespace:
                          description: Its namespace.
                          type: string
                        name:
                          description: Its name.
                          type: string
                        uid:
                          description: Its UID.
                          type: string
                    endedAt:
                      description: When its memory came back.
                      type: string
                      format: date-time
                    reason:
                      description: Why, in one word.
                      type: string
                    message:
                      description: The same in a sentence, with whom it gave way to.
                      type: string
                    workload:
                      description: Its controller, such as Job/train.
                      type: string
                    node:
                      description: The node of its grant.
                      type: string
                    sizesMiB:
                      description: What it held on each card.
                      type: array
                      items:
                        type: integer
                    peakMiB:
                      description: The most that it used on one card.
                      type: integer
                    grantedAt:
                      description: When it was granted.
                      type: string
                      format: date-time
