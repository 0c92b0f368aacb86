# Written by `make manifests` from the structs in core/gpulease/model. Do not edit.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: gputeams.gpulease.io
spec:
  group: gpulease.io
  scope: Cluster
  names:
    kind: GPUTeam
    listKind: GPUTeamList
    plural: gputeams
    singular: gputeam
    shortNames:
    - gt
    categories:
    - gpu
  versions:
  - name: v1alpha1
    served: true
    storage: true
    subresources:
      status: {}
    additionalPrinterColumns:
    - name: Guaranteed
      type: string
      jsonPath: .status.guaranteed
    - name: Used
      type: string
      jsonPath: .status.used
    - name: Borrowed
      type: string
      jsonPath: .status.borrowed
    - name: Waiting
      type: integer
      jsonPath: .status.waiting
    - name: Status
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].reason
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
    - name: Message
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].message
      priority: 1
    schema:
      openAPIV3Schema:
        description: Some namespaces, and the cards that they are guaranteed and may have at most.
        type: object
        required:
        - spec
        properties:
          spec:
            description: The terms. Lowering a limit stops new grants and evicts nothing.
            type: object
            properties:
              namespaces:
                description: Its namespaces. One that two teams claim belongs to the older.
                type: array
                items:
                  type: string
                  maxLength: 63
                  pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?$
                maxItems: 1000
              namespaceSelector:
                description: Its further namespaces, by their labels.
                type: object
                properties:
                  matchLabels:
                    description: Labels that must all be there.
                    type: object
                    additionalProperties:
                      type: string
                  matchExpressions:
                    description: Tests that must all hold.
                    type: array
                    items:
                      type: object
                      required:
                      - key
                      - operator
                      properties:
                        key:
                          description: The label.
                          type: string
                        operator:
                          description: How it is tested.
                          type: string
                          enum:
                          - In
                          - NotIn
                          - Exists
                          - DoesNotExist
                        values:
                          description: For In and NotIn.
                          type: array
                          items:
                            type: string
                x-kubernetes-map-type: atomic
              gpus:
                description: A card counts under the first entry that matches it. Others are borrowed, with no limit.
                type: array
                items:
                  type: object
                  properties:
                    models:
                      description: They match whole words in any case. Unset means any model.
                      type: array
                      items:
                        type: string
                        maxLength: 128
                        pattern: ^[A-Za-z0-9][A-Za-z0-9 ._()+/-]*$
                      maxItems: 32
                    guaranteed:
                      description: Cards that it may reclaim, and keeps. A share counts as its fraction of a card.
                      type: number
                      minimum: 0
                      maximum: 1000000
                    limit:
                      description: The most cards that it may hold. Unset means no limit.
                      type: number
                      minimum: 0
                      maximum: 1000000
                  x-kubernetes-validations:
                  - rule: '!has(self.guaranteed) || !has(self.limit) || self.guaranteed <= self.limit'
                    message: guaranteed is above limit; the limit counts guaranteed and borrowed cards together
                maxItems: 32
              weight:
                description: Its share of what is borrowed, against other teams' weights; 1 if unset.
                type: number
                minimum: 0.001
                maximum: 1000000
              defaults:
                description: For new pods and reservations that do not say.
                type: object
                properties:
                  ttl:
                    description: Such as 8h.
                    type: string
                    maxLength: 24
                  yieldWhenIdle:
                    description: Such as 30m.
                    type: string
                    maxLength: 24
                  park:
                    description: Whether pods are parked instead of evicted.
                    type: boolean
                  movable:
                    description: Whether the pods of ReplicaSets and StatefulSets may be moved.
                    type: boolean
              maxTtl:
                description: The longest ttl. A request without one gets it.
                type: string
                maxLength: 24
            x-kubernetes-validations:
            - rule: has(self.namespaces) || has(self.namespaceSelector)
              message: say who is in the team, with namespaces, namespaceSelector or both
          status:
            description: What it holds. Written by gpulease.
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
                description: Millionths of a card, by grant id and model. Kept only while it has a limit.
                type: object
                x-kubernetes-map-type: atomic
                additionalProperties:
                  type: object
                  x-kubernetes-map-type: atomic
                  additionalProperties:
                    type: integer
              swept:
                description: Whether the grants older than its limits are counted. Until then they admit nothing.
                type: boolean
              amendmentId:
                description: The last resize that was charged. Writing it keeps a sweep from undoing that.
                type: string
              namespaces:
                description: The first 100 of those that it has.
                type: array
                x-kubernetes-list-type: atomic
                items:
                  type: string
              gpus:
                description: The figures for each entry.
                type: array
                x-kubernetes-list-type: atomic
                items:
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                  properties:
                    models:
                      description: As in the spec.
                      type: array
                      x-kubernetes-list-type: atomic
                      items:
                        type: string
                    guaranteed:
                      description: The cards that it is guaranteed.
                      type: string
                    limit:
                      description: The most that it may hold.
                      type: string
                    used:
                      description: The cards that it holds.
                      type: string
                    borrowed:
                      description: Of those, the borrowed ones.
                      type: string
              guaranteed:
                description: Its guarantees, in words.
                type: string
              used:
                description: The cards that it holds, in words.
                type: string
              borrowed:
                description: Of those, the borrowed ones.
                type: string
              waiting:
                description: Its Pending leases.
                type: integer
              conditions:
                description: Ready, which is false for NamespaceConflict, UnknownNamespace, UnknownModel or Oversubscribed.
                type: array
                x-kubernetes-list-type: atomic
                items:
                  type: object
                  required:
                  - type
                  - status
                  x-kubernetes-preserve-unknown-fields: true
                  properties:
                    type:
                      description: Which condition.
                      type: string
                    status:
                      description: True or False.
                      type: string
                    reason:
                      description: Why, in one word.
                      type: string
                    message:
                      description: Why, in a sentence.
                      type: string
                    lastTransitionTime:
                      description: When the status last changed.
                      type: string
                      format: date-time
                    observedGeneration:
                      description: The generation that it was judged on.
                      type: integer
