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
    shortNames: [gt]
    categories: [gpu]
  versions:
    - name: v1alpha1
      served: true
      storage: true
      subresources:
        status: {}
      additionalPrinterColumns:
        - {name: Guaranteed, type: string, jsonPath: .status.guaranteed}
        - {name: Used, type: string, jsonPath: .status.used}
        - {name: Borrowed, type: string, jsonPath: .status.borrowed}
        - {name: Waiting, type: integer, jsonPath: .status.waiting}
        - {name: Status, type: string, jsonPath: '.status.conditions[?(@.type=="Ready")].reason'}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
        - {name: Message, type: string, jsonPath: '.status.conditions[?(@.type=="Ready")].message', priority: 1}
      schema:
        openAPIV3Schema:
          description: Some namespaces, and the cards that they are guaranteed and may have at most.
          type: object
          required: [spec]
          properties:
            spec:
              description: The terms. Lowering a limit stops new grants and evicts nothing.
              type: object
              x-kubernetes-validations:
                - rule: has(self.namespaces) || has(self.namespaceSelector)
                  message: say who is in the team, with namespaces, namespaceSelector or both
              properties:
                namespaces:
                  description: Its namespaces. One that two teams claim belongs to the older.
                  type: array
                  maxItems: 1000
                  items:
                    type: string
                    maxLength: 63
                    pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?$
                namespaceSelector:
                  description: Its further namespaces, by their labels.
                  type: object
                  x-kubernetes-map-type: atomic
                  properties:
                    matchLabels:
                      type: object
                      additionalProperties:
                        type: string
                    matchExpressions:
                      type: array
                      items:
                        type: object
                        required: [key, operator]
                        properties:
                          key:
                            type: string
                          operator:
                            type: string
                            enum: [In, NotIn, Exists, DoesNotExist]
                          values:
                            type: array
                            items:
                              type: string
                gpus:
                  description: A card counts under the first entry that matches it. Others are borrowed, with no limit.
                  type: array
                  maxItems: 32
                  items:
                    type: object
                    x-kubernetes-validations:
                      - rule: "!has(self.guaranteed) || !has(self.limit) || self.guaranteed <= self.limit"
                        message: guaranteed is above limit; the limit counts guaranteed and borrowed cards together
                    properties:
                      models:
                        description: They match whole words in any case. Unset means any model.
                        type: array
                        maxItems: 32
                        items:
                          type: string
                          maxLength: 128
                          pattern: ^[A-Za-z0-9][A-Za-z0-9 ._()+/-]*$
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
                maxTtl:
                  description: The longest ttl. A request without one gets it.
                  type: string
                  maxLength: 24
            # Unknown fields are kept at every depth, so that a rollback of the chart does not prune a later build's.
            status:
              description: What it holds. Written by gpulease.
              type: object
              x-kubernetes-preserve-unknown-fields: true
              properties:
                requires:
                  description: Features that a process must know before it may write this object. One that lacks any
                    sets the object aside.
                  type: array
                  x-kubernetes-list-type: atomic
                  items:
                    type: string
                namespaces:
                  description: The first 100 of those that it has.
                  type: array
                  x-kubernetes-list-type: atomic
                  items:
                    type: string
                gpus:
                  description: For each entry, its models, guarantee and limit, and the cards used and borrowed.
                  type: array
                  x-kubernetes-list-type: atomic
                  items:
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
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
                  description: Ready, which is false for NamespaceConflict, UnknownModel or Oversubscribed.
                  type: array
                  x-kubernetes-list-type: atomic
                  items:
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                swept:
                  description: Whether the grants older than its limit are counted. Until then the limit admits nothing.
                  type: boolean
                amendmentId:
                  description: The last resize that was charged.
                  type: string
                charges:
                  description: Millionths of a card, by grant id and model. Kept only while it has a limit.
                  type: object
                  x-kubernetes-map-type: atomic
                  additionalProperties:
                    type: object
                    additionalProperties:
                      type: integer
