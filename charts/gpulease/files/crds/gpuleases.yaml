# Written by `make manifests` from the structs in core/gpulease/model. Do not edit.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: gpuleases.gpulease.io
spec:
  group: gpulease.io
  scope: Namespaced
  names:
    kind: GPULease
    listKind: GPULeaseList
    plural: gpuleases
    singular: gpulease
    shortNames:
    - gl
    categories:
    - gpu
  versions:
  - name: v1alpha1
    served: true
    storage: true
    subresources:
      status: {}
    additionalPrinterColumns:
    - name: Phase
      type: string
      jsonPath: .status.phase
    - name: Pod
      type: string
      jsonPath: .spec.podRef.name
    - name: Node
      type: string
      jsonPath: .status.node
    - name: GPUs
      type: string
      jsonPath: .status.gpus
    - name: Memory
      type: string
      jsonPath: .status.memory
    - name: Reason
      type: string
      jsonPath: .status.reason
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
    - name: Parked
      type: date
      jsonPath: .status.parkedAt
    - name: Borrowed
      type: boolean
      jsonPath: .status.borrowed
    - name: Used MiB
      type: integer
      jsonPath: .status.usedMiB
      priority: 1
    - name: Expires
      type: string
      jsonPath: .status.expiresAt
      priority: 1
    - name: Message
      type: string
      jsonPath: .status.message
      priority: 1
    schema:
      openAPIV3Schema:
        description: A claim on GPU memory. gpulease makes one for every requesting pod; one that a user makes is a reservation.
        type: object
        required:
        - spec
        properties:
          spec:
            description: The request.
            type: object
            properties:
              memory:
                description: Per GPU, such as 8Gi, 8192Mi or 50% (of each card). A bare number is MiB, and at least 512. Unset
                  means whole cards. Change it to resize.
                x-kubernetes-int-or-string: true
                maxLength: 64
              maxMemory:
                description: For a pod, the most that its grant may grow to on each GPU as it allocates.
                x-kubernetes-int-or-string: true
                maxLength: 64
              gpus:
                description: Distinct cards on one node; 1 if unset.
                type: integer
                minimum: 1
                maximum: 64
              compute:
                description: Percent of each card's compute. Booked, not enforced. With 100 it has its cards alone.
                type: integer
                minimum: 0
                maximum: 100
              models:
                description: Allowed models. They match whole words in any case.
                type: array
                items:
                  type: string
                  maxLength: 128
                maxItems: 256
              uuids:
                description: Allowed cards.
                type: array
                items:
                  type: string
                  maxLength: 128
                maxItems: 256
              excludeModels:
                description: Models to avoid.
                type: array
                items:
                  type: string
                  maxLength: 128
                maxItems: 256
              excludeUuids:
                description: Cards to avoid.
                type: array
                items:
                  type: string
                  maxLength: 128
                maxItems: 256
              cardMemory:
                description: The smallest card that will do, such as 40Gi.
                type: string
                maxLength: 64
              link:
                description: The least that each pair of its cards must share.
                type: string
                enum:
                - nvlink
                - switch
                - numa
              policy:
                description: Take the fullest cards that fit (pack, the default) or the emptiest.
                type: string
                enum:
                - pack
                - spread
              ttl:
                description: The lease ends this long after its grant or last renewal, such as 90s, 2h or 1d, or none. A change
                  of it is also a renewal.
                type: string
                maxLength: 64
              yieldWhenIdle:
                description: After this long without GPU work, a waiting request of equal or higher priority may take its
                  place.
                type: string
                maxLength: 64
              nodeSelector:
                description: Labels that the node must have.
                type: object
                additionalProperties:
                  type: string
                  maxLength: 63
                maxProperties: 64
              tolerations:
                description: Node taints to tolerate, as on a pod.
                type: array
                items:
                  type: object
                  properties:
                    key:
                      description: The taint's key; empty with Exists matches all.
                      type: string
                      maxLength: 317
                    operator:
                      description: Equal if unset.
                      type: string
                      enum:
                      - Equal
                      - Exists
                    value:
                      description: The taint's value.
                      type: string
                      maxLength: 63
                    effect:
                      description: The taint's effect; empty matches all.
                      type: string
                      maxLength: 16
                    tolerationSeconds:
                      description: As on a pod, how long it outlasts an outage of its node.
                      type: integer
                maxItems: 64
              priorityClassName:
                description: Its place in the queue, and whom it may preempt. The cluster's default class if unset.
                type: string
                maxLength: 253
              gang:
                description: Set by gpulease on the lease that holds the places of a gang's members.
                type: boolean
              podRef:
                description: Set by gpulease on the lease that records a pod's request. A lease without it is a reservation.
                type: object
                required:
                - name
                - uid
                properties:
                  name:
                    description: The pod's name.
                    type: string
                    maxLength: 253
                  uid:
                    description: The pod's UID.
                    type: string
                    maxLength: 64
              renewTime:
                description: Change it to renew. The webhook stamps it with its own clock, and refuses once the lease has
                  expired.
                type: string
                format: date-time
              resizeTime:
                description: When a size was last changed under a grant. The webhook sets it.
                type: string
                format: date-time
              parking:
                description: An order to park or wake a pod that has gpulease.io/park.
                type: object
                required:
                - action
                - id
                properties:
                  action:
                    description: After Park, its next CUDA call wakes it. After Hold, only Wake does.
                    type: string
                    enum:
                    - Park
                    - Hold
                    - Wake
                  id:
                    description: Any text. Each new one is obeyed once.
                    type: string
                    minLength: 1
                    maxLength: 64
            x-kubernetes-validations:
            - rule: has(self.podRef) || has(self.gang) || has(self.memory) || has(self.gpus)
              message: set memory (such as 8Gi), gpus or both
            - rule: 'self == oldSelf || (has(self.gpus) ? has(oldSelf.gpus) && self.gpus == oldSelf.gpus : !has(oldSelf.gpus))
                && (has(self.compute) ? has(oldSelf.compute) && self.compute == oldSelf.compute : !has(oldSelf.compute)) &&
                (has(self.models) ? has(oldSelf.models) && self.models == oldSelf.models : !has(oldSelf.models)) && (has(self.uuids)
                ? has(oldSelf.uuids) && self.uuids == oldSelf.uuids : !has(oldSelf.uuids)) && (has(self.excludeModels) ? has(oldSelf.excludeModels)
                && self.excludeModels == oldSelf.excludeModels : !has(oldSelf.excludeModels)) && (has(self.excludeUuids) ?
                has(oldSelf.excludeUuids) && self.excludeUuids == oldSelf.excludeUuids : !has(oldSelf.excludeUuids)) && (has(self.cardMemory)
                ? has(oldSelf.cardMemory) && self.cardMemory == oldSelf.cardMemory : !has(oldSelf.cardMemory)) && (has(self.link)
                ? has(oldSelf.link) && self.link == oldSelf.link : !has(oldSelf.link)) && (has(self.policy) ? has(oldSelf.policy)
                && self.policy == oldSelf.policy : !has(oldSelf.policy)) && (has(self.yieldWhenIdle) ? has(oldSelf.yieldWhenIdle)
                && self.yieldWhenIdle == oldSelf.yieldWhenIdle : !has(oldSelf.yieldWhenIdle)) && (has(self.nodeSelector) ?
                has(oldSelf.nodeSelector) && self.nodeSelector == oldSelf.nodeSelector : !has(oldSelf.nodeSelector)) && (has(self.tolerations)
                ? has(oldSelf.tolerations) && self.tolerations == oldSelf.tolerations : !has(oldSelf.tolerations)) && (has(self.priorityClassName)
                ? has(oldSelf.priorityClassName) && self.priorityClassName == oldSelf.priorityClassName : !has(oldSelf.priorityClassName))
                && (has(self.gang) ? has(oldSelf.gang) && self.gang == oldSelf.gang : !has(oldSelf.gang)) && (has(self.podRef)
                ? has(oldSelf.podRef) && self.podRef == oldSelf.podRef : !has(oldSelf.podRef))'
              message: only memory, maxMemory, ttl, renewTime and parking can change; for the rest, make another lease
          status:
            description: What became of the request. Written by gpulease.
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
              phase:
                description: Parked means that its GPU memory is in host RAM, and Revoking that its pods were told to stop
                  and still hold the memory.
                type: string
                enum:
                - Pending
                - Active
                - Parked
                - Revoking
                - Ended
              reason:
                description: Why it waits, is parked or ended, in one word.
                type: string
              message:
                description: The same in a sentence.
                type: string
              node:
                description: The node of the grant.
                type: string
              gpus:
                description: The number of cards, granted or asked for.
                type: integer
              memory:
                description: Memory per card, granted or asked for.
                type: string
              certainMiB:
                description: For an elastic pod, the least that it has on a card.
                type: integer
              maxMiB:
                description: For an elastic pod, the most that it may grow to on a card.
                type: integer
              devices:
                description: The granted part of each card.
                type: array
                x-kubernetes-list-type: atomic
                items:
                  type: object
                  required:
                  - uuid
                  - memoryMiB
                  x-kubernetes-preserve-unknown-fields: true
                  properties:
                    uuid:
                      description: The card.
                      type: string
                    memoryMiB:
                      description: Memory on this card.
                      type: integer
                    compute:
                      description: Percent of this card's compute.
                      type: integer
                    usedMiB:
                      description: Memory in use on this card, where it is known. Written when it changes notably.
                      type: integer
                    utilisation:
                      description: Percent of the time that its kernels ran lately. Written when it changes notably.
                      type: integer
              bookedMiB:
                description: After a shrink, what stays booked on each card until it is given up.
                type: array
                x-kubernetes-list-type: atomic
                items:
                  type: integer
              copiedMiB:
                description: While it is parked, what it has in host RAM from each card.
                type: array
                x-kubernetes-list-type: atomic
                items:
                  type: integer
              usedMiB:
                description: Memory in use over all its cards, where it is known.
                type: integer
              peakMiB:
                description: 'The most that it has used on one card: exact under the cap, and else sampled. It stays after
                  the end.'
                type: integer
              obeyedOrder:
                description: The id of the last order in spec.parking that is over.
                type: string
              grantId:
                description: The grant's id in the node's GPULedger.
                type: string
              reservation:
                description: The reservation that the pod runs inside, or its gang's lease.
                type: string
              priority:
                description: Its priority, where that is not 0.
                type: integer
              team:
                description: The GPUTeam that its grant counts under.
                type: string
              borrowed:
                description: It is beyond its team's guarantee, so another team may reclaim its room.
                type: boolean
              grantedAt:
                description: When it was granted.
                type: string
                format: date-time
              expiresAt:
                description: When its ttl ends.
                type: string
                format: date-time
              parkedAt:
                description: Since when it is parked.
                type: string
                format: date-time
              wakeAt:
                description: Since when it wants to wake.
                type: string
                format: date-time
              revokedAt:
                description: When it was told to end.
                type: string
                format: date-time
              endedAt:
                description: When its memory came back.
                type: string
                format: date-time
              nomination:
                description: The one nomination that may evict for this request.
                type: object
                required:
                - id
                - node
                x-kubernetes-preserve-unknown-fields: true
                properties:
                  id:
                    description: Its id.
                    type: string
                  node:
                    description: The node whose GPULedger holds it.
                    type: string
              gang:
                description: For a gang.
                type: object
                x-kubernetes-preserve-unknown-fields: true
                properties:
                  size:
                    description: How many members start together.
                    type: integer
                  places:
                    description: One for each member.
                    type: array
                    x-kubernetes-list-type: atomic
                    items:
                      type: object
                      required:
                      - id
                      - node
                      - shape
                      - role
                      - pod
                      x-kubernetes-preserve-unknown-fields: true
                      properties:
                        id:
                          description: With devices, it is the id of a grant.
                          type: string
                        node:
                          description: The member's node.
                          type: string
                        shape:
                          description: Stands for the room that the member takes. A replacement must have the same.
                          type: string
                        role:
                          description: The member's index or name. A replacement with the same one is preferred.
                          type: string
                        pod:
                          description: The last pod that had the place.
                          type: string
                        podUID:
                          description: That pod's UID, until it has left.
                          type: string
                        devices:
                          description: The member's part of each card.
                          type: array
                          x-kubernetes-list-type: atomic
                          items:
                            type: object
                            required:
                            - uuid
                            - memoryMiB
                            x-kubernetes-preserve-unknown-fields: true
                            properties:
                              uuid:
                                description: The card.
                                type: string
                              memoryMiB:
                                description: Memory on this card.
                                type: integer
                              compute:
                                description: Percent of this card's compute.
                                type: integer
                              usedMiB:
                                description: Memory in use on this card, where it is known. Written when it changes notably.
                                type: integer
                              utilisation:
                                description: Percent of the time that its kernels ran lately. Written when it changes notably.
                                type: integer
                  startBy:
                    description: When it is taken down, unless every place has a bound pod by then.
                    type: string
                    format: date-time
                  failures:
                    description: Starts that have failed in a row.
                    type: integer
                  lastFailure:
                    description: Which member failed then, and why.
                    type: string
                  retryAt:
                    description: When it queues again.
                    type: string
                    format: date-time
                  avoid:
                    description: The nodes of the members that failed. It takes them only if it must.
                    type: array
                    x-kubernetes-list-type: atomic
                    items:
                      type: string
              amendmentId:
                description: The last resize or wake that was committed.
                type: string
              fence:
                description: The last attempt that was given up; writing it keeps that attempt from committing.
                type: string
              conditions:
                description: Granted, Idle, Expiring, OverBudget, CapBypassed, Uncapped, Resizing, GrowthRefused, Parkable,
                  Parked and EvictionBlocked.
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
