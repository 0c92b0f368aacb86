# Rendered from charts/gpulease by `make manifests`. Do not edit. See docs/install.md before you apply it.
---
# Source: gpulease/templates/crds.yaml
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  annotations:
    argocd.argoproj.io/sync-options: Delete=false,Prune=false
    helm.sh/resource-policy: keep
  labels:
    app.kubernetes.io/instance: gpulease
    app.kubernetes.io/name: gpulease
    app.kubernetes.io/version: 0.1.0
  name: gpuhistories.gpulease.io
spec:
  group: gpulease.io
  names:
    categories:
    - gpu
    kind: GPUHistory
    listKind: GPUHistoryList
    plural: gpuhistories
    shortNames:
    - gh
    singular: gpuhistory
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: How the namespace's leases ended in the last week, for `why`.
          It has 300 at most.
        properties:
          spec:
            description: The record. Written by gpulease.
            properties:
              endings:
                description: The newest first.
                items:
                  properties:
                    endedAt:
                      description: When its memory came back.
                      format: date-time
                      type: string
                    grantedAt:
                      description: When it was granted.
                      format: date-time
                      type: string
                    holder:
                      description: The pod or the reservation.
                      properties:
                        kind:
                          description: Pod or GPULease.
                          type: string
                        name:
                          description: Its name.
                          type: string
                        namespace:
                          description: Its namespace.
                          type: string
                        uid:
                          description: Its UID.
                          type: string
                      required:
                      - kind
                      - namespace
                      - name
                      - uid
                      type: object
                    message:
                      description: The same in a sentence, with whom it gave way to.
                      type: string
                    node:
                      description: The node of its grant.
                      type: string
                    peakMiB:
                      description: The most that it used on one card.
                      type: integer
                    reason:
                      description: Why, in one word.
                      type: string
                    sizesMiB:
                      description: What it held on each card.
                      items:
                        type: integer
                      type: array
                    workload:
                      description: Its controller, such as Job/train.
                      type: string
                  required:
                  - holder
                  - endedAt
                  - reason
                  type: object
                type: array
            type: object
        required:
        - spec
        type: object
    served: true
    storage: true
---
# Source: gpulease/templates/crds.yaml
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  annotations:
    argocd.argoproj.io/sync-options: Delete=false,Prune=false
    helm.sh/resource-policy: keep
  labels:
    app.kubernetes.io/instance: gpulease
    app.kubernetes.io/name: gpulease
    app.kubernetes.io/version: 0.1.0
  name: gpuleases.gpulease.io
spec:
  group: gpulease.io
  names:
    categories:
    - gpu
    kind: GPULease
    listKind: GPULeaseList
    plural: gpuleases
    shortNames:
    - gl
    singular: gpulease
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.phase
      name: Phase
      type: string
    - jsonPath: .spec.podRef.name
      name: Pod
      type: string
    - jsonPath: .status.node
      name: Node
      type: string
    - jsonPath: .status.gpus
      name: GPUs
      type: string
    - jsonPath: .status.memory
      name: Memory
      type: string
    - jsonPath: .status.reason
      name: Reason
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    - jsonPath: .status.parkedAt
      name: Parked
      type: date
    - jsonPath: .status.borrowed
      name: Borrowed
      type: boolean
    - jsonPath: .status.usedMiB
      name: Used MiB
      priority: 1
      type: integer
    - jsonPath: .status.expiresAt
      name: Expires
      priority: 1
      type: string
    - jsonPath: .status.message
      name: Message
      priority: 1
      type: string
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: A claim on GPU memory. gpulease makes one for every requesting
          pod; one that a user makes is a reservation.
        properties:
          spec:
            description: The request.
            properties:
              cardMemory:
                description: The smallest card that will do, such as 40Gi.
                maxLength: 64
                type: string
              compute:
                description: Percent of each card's compute. Booked, not enforced.
                  With 100 it has its cards alone.
                maximum: 100
                minimum: 0
                type: integer
              excludeModels:
                description: Models to avoid.
                items:
                  maxLength: 128
                  type: string
                maxItems: 256
                type: array
              excludeUuids:
                description: Cards to avoid.
                items:
                  maxLength: 128
                  type: string
                maxItems: 256
                type: array
              gang:
                description: Set by gpulease on the lease that holds the places of
                  a gang's members.
                type: boolean
              gpus:
                description: Distinct cards on one node; 1 if unset.
                maximum: 64
                minimum: 1
                type: integer
              link:
                description: The least that each pair of its cards must share.
                enum:
                - nvlink
                - switch
                - numa
                type: string
              maxMemory:
                description: For a pod, the most that its grant may grow to on each
                  GPU as it allocates.
                maxLength: 64
                x-kubernetes-int-or-string: true
              memory:
                description: Per GPU, such as 8Gi, 8192Mi or 50% (of each card). A
                  bare number is MiB, and at least 512. Unset means whole cards. Change
                  it to resize.
                maxLength: 64
                x-kubernetes-int-or-string: true
              models:
                description: Allowed models. They match whole words in any case.
                items:
                  maxLength: 128
                  type: string
                maxItems: 256
                type: array
              nodeSelector:
                additionalProperties:
                  maxLength: 63
                  type: string
                description: Labels that the node must have.
                maxProperties: 64
                type: object
              parking:
                description: An order to park or wake a pod that has gpulease.io/park.
                properties:
                  action:
                    description: After Park, its next CUDA call wakes it. After Hold,
                      only Wake does.
                    enum:
                    - Park
                    - Hold
                    - Wake
                    type: string
                  id:
                    description: Any text. Each new one is obeyed once.
                    maxLength: 64
                    minLength: 1
                    type: string
                required:
                - action
                - id
                type: object
              podRef:
                description: Set by gpulease on the lease that records a pod's request.
                  A lease without it is a reservation.
                properties:
                  name:
                    description: The pod's name.
                    maxLength: 253
                    type: string
                  uid:
                    description: The pod's UID.
                    maxLength: 64
                    type: string
                required:
                - name
                - uid
                type: object
              policy:
                description: Take the fullest cards that fit (pack, the default) or
                  the emptiest.
                enum:
                - pack
                - spread
                type: string
              priorityClassName:
                description: Its place in the queue, and whom it may preempt. The
                  cluster's default class if unset.
                maxLength: 253
                type: string
              renewTime:
                description: Change it to renew. The webhook stamps it with its own
                  clock, and refuses once the lease has expired.
                format: date-time
                type: string
              resizeTime:
                description: When a size was last changed under a grant. The webhook
                  sets it.
                format: date-time
                type: string
              tolerations:
                description: Node taints to tolerate, as on a pod.
                items:
                  properties:
                    effect:
                      description: The taint's effect; empty matches all.
                      maxLength: 16
                      type: string
                    key:
                      description: The taint's key; empty with Exists matches all.
                      maxLength: 317
                      type: string
                    operator:
                      description: Equal if unset.
                      enum:
                      - Equal
                      - Exists
                      type: string
                    tolerationSeconds:
                      description: As on a pod, how long it outlasts an outage of
                        its node.
                      type: integer
                    value:
                      description: The taint's value.
                      maxLength: 63
                      type: string
                  type: object
                maxItems: 64
                type: array
              ttl:
                description: The lease ends this long after its grant or last renewal,
                  such as 90s, 2h or 1d, or none. A change of it is also a renewal.
                maxLength: 64
                type: string
              uuids:
                description: Allowed cards.
                items:
                  maxLength: 128
                  type: string
                maxItems: 256
                type: array
              yieldWhenIdle:
                description: After this long without GPU work, a waiting request of
                  equal or higher priority may take its place.
                maxLength: 64
                type: string
            type: object
            x-kubernetes-validations:
            - message: set memory (such as 8Gi), gpus or both
              rule: has(self.podRef) || has(self.gang) || has(self.memory) || has(self.gpus)
            - message: only memory, maxMemory, ttl, renewTime and parking can change;
                for the rest, make another lease
              rule: 'self == oldSelf || (has(self.gpus) ? has(oldSelf.gpus) && self.gpus
                == oldSelf.gpus : !has(oldSelf.gpus)) && (has(self.compute) ? has(oldSelf.compute)
                && self.compute == oldSelf.compute : !has(oldSelf.compute)) && (has(self.models)
                ? has(oldSelf.models) && self.models == oldSelf.models : !has(oldSelf.models))
                && (has(self.uuids) ? has(oldSelf.uuids) && self.uuids == oldSelf.uuids
                : !has(oldSelf.uuids)) && (has(self.excludeModels) ? has(oldSelf.excludeModels)
                && self.excludeModels == oldSelf.excludeModels : !has(oldSelf.excludeModels))
                && (has(self.excludeUuids) ? has(oldSelf.excludeUuids) && self.excludeUuids
                == oldSelf.excludeUuids : !has(oldSelf.excludeUuids)) && (has(self.cardMemory)
                ? has(oldSelf.cardMemory) && self.cardMemory == oldSelf.cardMemory
                : !has(oldSelf.cardMemory)) && (has(self.link) ? has(oldSelf.link)
                && self.link == oldSelf.link : !has(oldSelf.link)) && (has(self.policy)
                ? has(oldSelf.policy) && self.policy == oldSelf.policy : !has(oldSelf.policy))
                && (has(self.yieldWhenIdle) ? has(oldSelf.yieldWhenIdle) && self.yieldWhenIdle
                == oldSelf.yieldWhenIdle : !has(oldSelf.yieldWhenIdle)) && (has(self.nodeSelector)
                ? has(oldSelf.nodeSelector) && self.nodeSelector == oldSelf.nodeSelector
                : !has(oldSelf.nodeSelector)) && (has(self.tolerations) ? has(oldSelf.tolerations)
                && self.tolerations == oldSelf.tolerations : !has(oldSelf.tolerations))
                && (has(self.priorityClassName) ? has(oldSelf.priorityClassName) &&
                self.priorityClassName == oldSelf.priorityClassName : !has(oldSelf.priorityClassName))
                && (has(self.gang) ? has(oldSelf.gang) && self.gang == oldSelf.gang
                : !has(oldSelf.gang)) && (has(self.podRef) ? has(oldSelf.podRef) &&
                self.podRef == oldSelf.podRef : !has(oldSelf.podRef))'
          status:
            description: What became of the request. Written by gpulease.
            properties:
              amendmentId:
                description: The last resize or wake that was committed.
                type: string
              bookedMiB:
                description: After a shrink, what stays booked on each card until
                  it is given up.
                items:
                  type: integer
                type: array
                x-kubernetes-list-type: atomic
              borrowed:
                description: It is beyond its team's guarantee, so another team may
                  reclaim its room.
                type: boolean
              certainMiB:
                description: For an elastic pod, the least that it has on a card.
                type: integer
              conditions:
                description: Granted, Idle, Expiring, OverBudget, CapBypassed, Uncapped,
                  Resizing, GrowthRefused, Parkable, Parked and EvictionBlocked.
                items:
                  properties:
                    lastTransitionTime:
                      description: When the status last changed.
                      format: date-time
                      type: string
                    message:
                      description: Why, in a sentence.
                      type: string
                    observedGeneration:
                      description: The generation that it was judged on.
                      type: integer
                    reason:
                      description: Why, in one word.
                      type: string
                    status:
                      description: True or False.
                      type: string
                    type:
                      description: Which condition.
                      type: string
                  required:
                  - type
                  - status
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                type: array
                x-kubernetes-list-type: atomic
              copiedMiB:
                description: While it is parked, what it has in host RAM from each
                  card.
                items:
                  type: integer
                type: array
                x-kubernetes-list-type: atomic
              devices:
                description: The granted part of each card.
                items:
                  properties:
                    compute:
                      description: Percent of this card's compute.
                      type: integer
                    memoryMiB:
                      description: Memory on this card.
                      type: integer
                    usedMiB:
                      description: Memory in use on this card, where it is known.
                        Written when it changes notably.
                      type: integer
                    utilisation:
                      description: Percent of the time that its kernels ran lately.
                        Written when it changes notably.
                      type: integer
                    uuid:
                      description: The card.
                      type: string
                  required:
                  - uuid
                  - memoryMiB
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                type: array
                x-kubernetes-list-type: atomic
              endedAt:
                description: When its memory came back.
                format: date-time
                type: string
              expiresAt:
                description: When its ttl ends.
                format: date-time
                type: string
              fence:
                description: The last attempt that was given up; writing it keeps
                  that attempt from committing.
                type: string
              gang:
                description: For a gang.
                properties:
                  avoid:
                    description: The nodes of the members that failed. It takes them
                      only if it must.
                    items:
                      type: string
                    type: array
                    x-kubernetes-list-type: atomic
                  failures:
                    description: Starts that have failed in a row.
                    type: integer
                  lastFailure:
                    description: Which member failed then, and why.
                    type: string
                  places:
                    description: One for each member.
                    items:
                      properties:
                        devices:
                          description: The member's part of each card.
                          items:
                            properties:
                              compute:
                                description: Percent of this card's compute.
                                type: integer
                              memoryMiB:
                                description: Memory on this card.
                                type: integer
                              usedMiB:
                                description: Memory in use on this card, where it
                                  is known. Written when it changes notably.
                                type: integer
                              utilisation:
                                description: Percent of the time that its kernels
                                  ran lately. Written when it changes notably.
                                type: integer
                              uuid:
                                description: The card.
                                type: string
                            required:
                            - uuid
                            - memoryMiB
                            type: object
                            x-kubernetes-preserve-unknown-fields: true
                          type: array
                          x-kubernetes-list-type: atomic
                        id:
                          description: With devices, it is the id of a grant.
                          type: string
                        node:
                          description: The member's node.
                          type: string
                        pod:
                          description: The last pod that had the place.
                          type: string
                        podUID:
                          description: That pod's UID, until it has left.
                          type: string
                        role:
                          description: The member's index or name. A replacement with
                            the same one is preferred.
                          type: string
                        shape:
                          description: Stands for the room that the member takes.
                            A replacement must have the same.
                          type: string
                      required:
                      - id
                      - node
                      - shape
                      - role
                      - pod
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                    type: array
                    x-kubernetes-list-type: atomic
                  retryAt:
                    description: When it queues again.
                    format: date-time
                    type: string
                  size:
                    description: How many members start together.
                    type: integer
                  startBy:
                    description: When it is taken down, unless every place has a bound
                      pod by then.
                    format: date-time
                    type: string
                type: object
                x-kubernetes-preserve-unknown-fields: true
              gpus:
                description: The number of cards, granted or asked for.
                type: integer
              grantId:
                description: The grant's id in the node's GPULedger.
                type: string
              grantedAt:
                description: When it was granted.
                format: date-time
                type: string
              maxMiB:
                description: For an elastic pod, the most that it may grow to on a
                  card.
                type: integer
              memory:
                description: Memory per card, granted or asked for.
                type: string
              message:
                description: The same in a sentence.
                type: string
              node:
                description: The node of the grant.
                type: string
              nomination:
                description: The one nomination that may evict for this request.
                properties:
                  id:
                    description: Its id.
                    type: string
                  node:
                    description: The node whose GPULedger holds it.
                    type: string
                required:
                - id
                - node
                type: object
                x-kubernetes-preserve-unknown-fields: true
              obeyedOrder:
                description: The id of the last order in spec.parking that is over.
                type: string
              parkedAt:
                description: Since when it is parked.
                format: date-time
                type: string
              peakMiB:
                description: 'The most that it has used on one card: exact under the
                  cap, and else sampled. It stays after the end.'
                type: integer
              phase:
                description: Parked means that its GPU memory is in host RAM, and
                  Revoking that its pods were told to stop and still hold the memory.
                enum:
                - Pending
                - Active
                - Parked
                - Revoking
                - Ended
                type: string
              priority:
                description: Its priority, where that is not 0.
                type: integer
              reason:
                description: Why it waits, is parked or ended, in one word.
                type: string
              requires:
                description: Features that a process must know before it may write
                  this object. One that lacks any sets the object aside.
                items:
                  type: string
                type: array
                x-kubernetes-list-type: atomic
              reservation:
                description: The reservation that the pod runs inside, or its gang's
                  lease.
                type: string
              revokedAt:
                description: When it was told to end.
                format: date-time
                type: string
              team:
                description: The GPUTeam that its grant counts under.
                type: string
              usedMiB:
                description: Memory in use over all its cards, where it is known.
                type: integer
              wakeAt:
                description: Since when it wants to wake.
                format: date-time
                type: string
            type: object
            x-kubernetes-preserve-unknown-fields: true
        required:
        - spec
        type: object
    served: true
    storage: true
    subresources:
      status: {}
---
# Source: gpulease/templates/crds.yaml
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  annotations:
    argocd.argoproj.io/sync-options: Delete=false,Prune=false
    helm.sh/resource-policy: keep
  labels:
    app.kubernetes.io/instance: gpulease
    app.kubernetes.io/name: gpulease
    app.kubernetes.io/version: 0.1.0
  name: gpuledgers.gpulease.io
spec:
  group: gpulease.io
  names:
    categories:
    - gpu
    kind: GPULedger
    listKind: GPULedgerList
    plural: gpuledgers
    shortNames:
    - gld
    singular: gpuledger
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.gpuCount
      name: GPUs
      type: integer
    - jsonPath: .status.memoryMiB
      name: Memory MiB
      type: integer
    - jsonPath: .status.bookedMiB
      name: Booked MiB
      type: integer
    - jsonPath: .status.grantCount
      name: Grants
      type: integer
    - jsonPath: .spec.cordon
      name: Cordon
      type: string
    - jsonPath: .spec.drain
      name: Drain
      type: string
    - jsonPath: .status.closed
      name: Closed
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: One node's cards and every grant on them; the only authority
          on GPU memory. Named as its node.
        properties:
          spec:
            description: What an admin asks of the node.
            properties:
              cordon:
                description: Stops new grants.
                properties:
                  deadline:
                    description: 'For a drain: disruption budgets are honoured until
                      this time, and pods are deleted after it.'
                    format: date-time
                    type: string
                  gpus:
                    description: Single cards, by UUID.
                    items:
                      maxLength: 128
                      type: string
                    maxItems: 256
                    type: array
                  node:
                    description: Every card of the node.
                    type: boolean
                type: object
                x-kubernetes-validations:
                - message: set node to true or list UUIDs in gpus; to clear it, remove
                    the whole field
                  rule: (has(self.node) && self.node) || (has(self.gpus) && size(self.gpus)
                    > 0)
              drain:
                description: Stops new grants and evicts the holders. Removing it
                  cancels what has not happened yet.
                properties:
                  deadline:
                    description: 'For a drain: disruption budgets are honoured until
                      this time, and pods are deleted after it.'
                    format: date-time
                    type: string
                  gpus:
                    description: Single cards, by UUID.
                    items:
                      maxLength: 128
                      type: string
                    maxItems: 256
                    type: array
                  node:
                    description: Every card of the node.
                    type: boolean
                type: object
                x-kubernetes-validations:
                - message: set node to true or list UUIDs in gpus; to clear it, remove
                    the whole field
                  rule: (has(self.node) && self.node) || (has(self.gpus) && size(self.gpus)
                    > 0)
              emptySince:
                description: Stops new grants and moves the node's pods to other nodes.
                  The operator removes it once the node is empty, or once it cannot
                  be emptied.
                format: date-time
                type: string
            type: object
          status:
            description: The books. Written by gpulease, always conditional on the
              resourceVersion.
            properties:
              bookedMiB:
                description: Granted memory over all cards.
                type: integer
              closed:
                description: Why the node's plugin allows no new grants.
                type: string
              features:
                description: What the node offers, of cap, park and elastic.
                items:
                  type: string
                type: array
                x-kubernetes-list-type: atomic
              gpuCount:
                description: The number of cards.
                type: integer
              gpus:
                description: The cards.
                items:
                  properties:
                    excess:
                      description: The parts of unaccountedMiB that pods use beyond
                        their grants, or without one. Such a pod is evicted when it
                        is in somebody's way.
                      items:
                        properties:
                          holder:
                            description: The pod.
                            properties:
                              kind:
                                description: Pod or GPULease.
                                type: string
                              name:
                                description: Its name.
                                type: string
                              namespace:
                                description: Its namespace.
                                type: string
                              uid:
                                description: Its UID.
                                type: string
                            required:
                            - kind
                            - namespace
                            - name
                            - uid
                            type: object
                            x-kubernetes-preserve-unknown-fields: true
                          memoryMiB:
                            description: How much.
                            type: integer
                          since:
                            description: Since when.
                            format: date-time
                            type: string
                        required:
                        - holder
                        - memoryMiB
                        - since
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                      type: array
                      x-kubernetes-list-type: atomic
                    health:
                      description: Only a Healthy card takes grants. The holders of
                        a Failed one are evicted.
                      enum:
                      - Healthy
                      - Failed
                      - Unknown
                      - Excluded
                      type: string
                    index:
                      description: The driver's index. The MIG instances of GPU 0
                        count from 100, and those of GPU 1 from 200.
                      type: integer
                    memoryMiB:
                      description: What can be granted; the total less the driver's
                        reserve and the margin.
                      type: integer
                    mig:
                      description: Set for a MIG instance.
                      properties:
                        parent:
                          description: The UUID of its GPU, which is listed too and
                            takes no grants.
                          type: string
                        parentMiB:
                          description: The size of its GPU. A team is charged the
                            share of that.
                          type: integer
                        profile:
                          description: Such as 1g.10gb.
                          type: string
                      required:
                      - parent
                      - profile
                      - parentMiB
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                    model:
                      description: The product name.
                      type: string
                    numa:
                      description: Of the rest, those on its NUMA node.
                      items:
                        type: integer
                      type: array
                      x-kubernetes-list-type: atomic
                    nvlink:
                      description: The indexes of the cards that it reaches over NVLink.
                      items:
                        type: integer
                      type: array
                      x-kubernetes-list-type: atomic
                    reason:
                      description: Why it is not Healthy.
                      type: string
                    selfTestMiB:
                      description: The part of unaccountedMiB that the node's self-test
                        has booked, while it runs.
                      type: integer
                    switch:
                      description: Of the others, those that it reaches through PCIe
                        switches alone.
                      items:
                        type: integer
                      type: array
                      x-kubernetes-list-type: atomic
                    totalMiB:
                      description: The whole card.
                      type: integer
                    unaccountedMiB:
                      description: Memory in use that no grant covers. It is subtracted
                        from the free room.
                      type: integer
                    usedMiB:
                      description: Memory in use on this card, where it is known.
                        Written when it changes notably.
                      type: integer
                    utilisation:
                      description: Percent of the time that any kernel ran lately.
                        Written when it changes notably.
                      type: integer
                    uuid:
                      description: The driver's UUID.
                      type: string
                  required:
                  - uuid
                  - index
                  - model
                  - memoryMiB
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                type: array
                x-kubernetes-list-type: atomic
              grantCount:
                description: The number of grants.
                type: integer
              grants:
                description: Who holds what.
                items:
                  properties:
                    admittedMiB:
                      description: What Kueue has admitted it with on each card. It
                        may not grow past that.
                      type: integer
                    amendment:
                      description: A resize that is not over. Its lists are in the
                        order of devices, where memoryMiB is the largest size that
                        the holder may be using.
                      properties:
                        bookedBeforeMiB:
                          description: What a rollback books again.
                          items:
                            type: integer
                          type: array
                          x-kubernetes-list-type: atomic
                        id:
                          description: Names one attempt, and is never used again.
                          type: string
                        inUse:
                          description: The node has measured more than a smaller size
                            in use, and keeps that booked.
                          type: boolean
                        sizesMiB:
                          description: The sizes that the holder is committed to,
                            and capped at.
                          items:
                            type: integer
                          type: array
                          x-kubernetes-list-type: atomic
                        startedAt:
                          description: When it was booked.
                          format: date-time
                          type: string
                        targetMiB:
                          description: The sizes that it is to get. Gone once that
                            is decided.
                          items:
                            type: integer
                          type: array
                          x-kubernetes-list-type: atomic
                      required:
                      - id
                      - sizesMiB
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                    capBypassed:
                      description: By how much, and under which driver.
                      type: string
                    capBypassedSince:
                      description: Since when the driver shows more for its pod than
                        the cap has counted.
                      format: date-time
                      type: string
                    closing:
                      description: Why this reservation takes no new pods.
                      type: string
                    devices:
                      description: Its part of each card.
                      items:
                        properties:
                          compute:
                            description: Percent of this card's compute.
                            type: integer
                          memoryMiB:
                            description: Memory on this card.
                            type: integer
                          usedMiB:
                            description: Memory in use on this card, where it is known.
                              Written when it changes notably.
                            type: integer
                          utilisation:
                            description: Percent of the time that its kernels ran
                              lately. Written when it changes notably.
                            type: integer
                          uuid:
                            description: The card.
                            type: string
                        required:
                        - uuid
                        - memoryMiB
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                      type: array
                      x-kubernetes-list-type: atomic
                    elastic:
                      description: Set for a pod with max-memory.
                      properties:
                        certainMiB:
                          description: The least that it has.
                          items:
                            type: integer
                          type: array
                          x-kubernetes-list-type: atomic
                        heldSince:
                          description: Since when an allocation waits for those.
                          format: date-time
                          type: string
                        maxMiB:
                          description: The most that it may grow to.
                          items:
                            type: integer
                          type: array
                          x-kubernetes-list-type: atomic
                        refusal:
                          description: Why that allocation was refused.
                          type: string
                        wantedMiB:
                          description: The sizes that its node asks for.
                          items:
                            type: integer
                          type: array
                          x-kubernetes-list-type: atomic
                      required:
                      - certainMiB
                      - maxMiB
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                    expiresAt:
                      description: When its ttl ends.
                      format: date-time
                      type: string
                    gang:
                      description: For the place of a gang's member, how many members
                        the gang has.
                      type: integer
                    grantedAt:
                      description: When it was added.
                      format: date-time
                      type: string
                    holder:
                      description: The pod or reservation.
                      properties:
                        kind:
                          description: Pod or GPULease.
                          type: string
                        name:
                          description: Its name.
                          type: string
                        namespace:
                          description: Its namespace.
                          type: string
                        uid:
                          description: Its UID.
                          type: string
                      required:
                      - kind
                      - namespace
                      - name
                      - uid
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                    id:
                      description: Names one attempt, and is never used again.
                      type: string
                    idleSince:
                      description: Its last GPU work. Set only once it has yielded.
                      format: date-time
                      type: string
                    library:
                      description: What the cap's library does in its pod, of Caps,
                        Watches and Absent. It never changes.
                      type: string
                    movedAt:
                      description: When that move began.
                      format: date-time
                      type: string
                    overBudgetSince:
                      description: Since when it uses more than it was granted.
                      format: date-time
                      type: string
                    parking:
                      description: The pod has offered to be parked. While it is,
                        devices books nothing.
                      properties:
                        awaySince:
                          description: Since when it is off its cards and free to
                            return. Unset while it is held.
                          format: date-time
                          type: string
                        busySince:
                          description: Since when it works without a pause. Set after
                            30 s, for a controller's pod.
                          format: date-time
                          type: string
                        compute:
                          description: The compute that it gets back.
                          type: integer
                        copiedMiB:
                          description: What its last parking copied to host RAM, in
                            the order of devices.
                          items:
                            type: integer
                          type: array
                          x-kubernetes-list-type: atomic
                        failure:
                          description: Why the last try to park or wake it failed.
                          type: string
                        grewAt:
                          description: When it last booked more memory.
                          format: date-time
                          type: string
                        held:
                          description: Only its owner wakes it.
                          type: boolean
                        holdsMiB:
                          description: The least that it can be restored into, in
                            the order of devices.
                          items:
                            type: integer
                          type: array
                          x-kubernetes-list-type: atomic
                        id:
                          description: Names the last time that it was told to park.
                          type: string
                        mayPreempt:
                          description: False if its PriorityClass lets its wake displace
                            nobody.
                          type: boolean
                        message:
                          description: The last thing that happened.
                          type: string
                        obstacle:
                          description: Why it cannot be parked now.
                          type: string
                        order:
                          description: The id of the last order in its lease that
                            was dealt with.
                          type: string
                        parkMs:
                          description: How long its last parking took, in milliseconds.
                          type: integer
                        reason:
                          description: Why that was.
                          type: string
                        restoreMs:
                          description: How long its last restore took, in milliseconds.
                          type: integer
                        resumedAt:
                          description: The last few times that it went back to work
                            after it had yielded.
                          items:
                            format: date-time
                            type: string
                          type: array
                          x-kubernetes-list-type: atomic
                        since:
                          description: When it came into this state.
                          format: date-time
                          type: string
                        sizesMiB:
                          description: What it gets back when it wakes, in the order
                            of devices.
                          items:
                            type: integer
                          type: array
                          x-kubernetes-list-type: atomic
                        state:
                          description: Awake, Parking, Parked or Lost.
                          type: string
                        wakeAt:
                          description: Since when it wants to wake.
                          format: date-time
                          type: string
                        workedAt:
                          description: Its last GPU work before it was last told to
                            park.
                          format: date-time
                          type: string
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                    peakMiB:
                      description: The most that the cap's library has counted on
                        one card.
                      type: integer
                    priority:
                      description: The holder's priority.
                      type: integer
                    quietSince:
                      description: Its last GPU work, once that is devicePlugin.idleAfter
                        ago. It only informs.
                      format: date-time
                      type: string
                    reservation:
                      description: The id of the reservation's grant that this one
                        is inside.
                      type: string
                    sandboxed:
                      description: Its pod runs under gVisor or Kata, where the node
                        cannot see it work.
                      type: boolean
                    stranded:
                      description: It was told to stop on a node that is down; still
                        booked, no longer charged.
                      type: boolean
                    succeeds:
                      description: For the replacement of a pod that was moved, the
                        id of that pod's grant.
                      type: string
                    uncapped:
                      description: Why a pod that is capped by default, or that may
                        yield, has not got the cap's library.
                      type: string
                    yieldAfterSeconds:
                      description: How long it may be idle before it yields.
                      type: integer
                  required:
                  - id
                  - holder
                  - devices
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                type: array
                x-kubernetes-list-type: atomic
              memoryMiB:
                description: Grantable memory over all cards.
                type: integer
              moves:
                description: Room kept for the replacements of pods that are being
                  moved.
                items:
                  properties:
                    begunAt:
                      description: When the operator decided to evict the pod.
                      format: date-time
                      type: string
                    createdAt:
                      description: When the room was set aside.
                      format: date-time
                      type: string
                    devices:
                      description: The room.
                      items:
                        properties:
                          compute:
                            description: Percent of this card's compute.
                            type: integer
                          memoryMiB:
                            description: Memory on this card.
                            type: integer
                          usedMiB:
                            description: Memory in use on this card, where it is known.
                              Written when it changes notably.
                            type: integer
                          utilisation:
                            description: Percent of the time that its kernels ran
                              lately. Written when it changes notably.
                            type: integer
                          uuid:
                            description: The card.
                            type: string
                        required:
                        - uuid
                        - memoryMiB
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                      type: array
                      x-kubernetes-list-type: atomic
                    goneAt:
                      description: When the pod was gone.
                      format: date-time
                      type: string
                    grantId:
                      description: Its grant.
                      type: string
                    id:
                      description: That of the waiter's nomination, if it has one.
                        All moves for one waiter share it.
                      type: string
                    lineage:
                      description: Names its controller and its request. The next
                        pod that has both is its replacement.
                      type: string
                    pod:
                      description: The pod that is moved.
                      properties:
                        kind:
                          description: Pod or GPULease.
                          type: string
                        name:
                          description: Its name.
                          type: string
                        namespace:
                          description: Its namespace.
                          type: string
                        uid:
                          description: Its UID.
                          type: string
                      required:
                      - kind
                      - namespace
                      - name
                      - uid
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                    source:
                      description: Its node.
                      type: string
                    waiter:
                      description: Whom it is moved for, which may be itself. Unset
                        if it is to empty its node.
                      properties:
                        kind:
                          description: Pod or GPULease.
                          type: string
                        name:
                          description: Its name.
                          type: string
                        namespace:
                          description: Its namespace.
                          type: string
                        uid:
                          description: Its UID.
                          type: string
                      required:
                      - kind
                      - namespace
                      - name
                      - uid
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                  required:
                  - id
                  - pod
                  - grantId
                  - source
                  - lineage
                  - devices
                  - createdAt
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                type: array
                x-kubernetes-list-type: atomic
              nominations:
                description: Room kept for a waiting request, oldest first. Only it,
                  or a higher priority, may take that room.
                items:
                  properties:
                    createdAt:
                      description: When it was made.
                      format: date-time
                      type: string
                    devices:
                      description: The room.
                      items:
                        properties:
                          compute:
                            description: Percent of this card's compute.
                            type: integer
                          memoryMiB:
                            description: Memory on this card.
                            type: integer
                          usedMiB:
                            description: Memory in use on this card, where it is known.
                              Written when it changes notably.
                            type: integer
                          utilisation:
                            description: Percent of the time that its kernels ran
                              lately. Written when it changes notably.
                            type: integer
                          uuid:
                            description: The card.
                            type: string
                        required:
                        - uuid
                        - memoryMiB
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                      type: array
                      x-kubernetes-list-type: atomic
                    guaranteed:
                      description: Its team is guaranteed the room. It then ranks
                        above any priority.
                      type: boolean
                    holder:
                      description: The pod or lease. For a growth or a wake, its UID
                        ends in /growth.
                      properties:
                        kind:
                          description: Pod or GPULease.
                          type: string
                        name:
                          description: Its name.
                          type: string
                        namespace:
                          description: Its namespace.
                          type: string
                        uid:
                          description: Its UID.
                          type: string
                      required:
                      - kind
                      - namespace
                      - name
                      - uid
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                    id:
                      description: Names the nomination.
                      type: string
                    keepsNode:
                      description: Its victims also make room in CPU or RAM, so no
                        new pod takes any of the node's cards.
                      type: boolean
                    moved:
                      description: Those of the victims that are moved. Each has a
                        move with this id.
                      items:
                        type: string
                      type: array
                      x-kubernetes-list-type: atomic
                    parts:
                      description: For a gang, on how many nodes it is under this
                        id. Nobody is evicted for fewer.
                      type: integer
                    priority:
                      description: The request's priority.
                      type: integer
                    reason:
                      description: Why it was made.
                      enum:
                      - Preemption
                      - Starvation
                      - Quota
                      type: string
                    target:
                      description: For Quota, whose victims make room in a quota or
                        a team, the node of its devices.
                      type: string
                    victims:
                      description: The ids of the grants to evict.
                      items:
                        type: string
                      type: array
                      x-kubernetes-list-type: atomic
                    waitingSince:
                      description: For Starvation, when the request was made. An older
                        one may replace it.
                      format: date-time
                      type: string
                  required:
                  - id
                  - holder
                  - devices
                  - priority
                  - createdAt
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                type: array
                x-kubernetes-list-type: atomic
              refusals:
                description: Pods bound to this node that have no grant and cannot
                  be adopted. They are evicted.
                items:
                  properties:
                    holder:
                      description: The pod.
                      properties:
                        kind:
                          description: Pod or GPULease.
                          type: string
                        name:
                          description: Its name.
                          type: string
                        namespace:
                          description: Its namespace.
                          type: string
                        uid:
                          description: Its UID.
                          type: string
                      required:
                      - kind
                      - namespace
                      - name
                      - uid
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                    message:
                      description: Why.
                      type: string
                  required:
                  - holder
                  - message
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                type: array
                x-kubernetes-list-type: atomic
              requires:
                description: Features that a process must know before it may write
                  this object. One that lacks any sets it aside.
                items:
                  type: string
                type: array
                x-kubernetes-list-type: atomic
              selfTests:
                description: The last self-test of each model of card. A failure takes
                  cap or park out of the features.
                items:
                  properties:
                    build:
                      description: Names the build of the cap's library.
                      type: string
                    capFailure:
                      description: Why the cap does not work. Unset if it does.
                      type: string
                    driver:
                      description: The driver's version.
                      type: string
                    failures:
                      description: How many tests in a row have failed. The wait for
                        the next one grows with it.
                      type: integer
                    model:
                      description: The card's product name.
                      type: string
                    parkFailure:
                      description: Why parking does not work. Unset if it does.
                      type: string
                    testedAt:
                      description: When it ended.
                      format: date-time
                      type: string
                    triedParking:
                      description: Unset if parking was off, so that only the cap
                        was tried.
                      type: boolean
                  required:
                  - driver
                  - model
                  - build
                  - testedAt
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                type: array
                x-kubernetes-list-type: atomic
            type: object
            x-kubernetes-preserve-unknown-fields: true
        type: object
    served: true
    storage: true
    subresources:
      status: {}
---
# Source: gpulease/templates/crds.yaml
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  annotations:
    argocd.argoproj.io/sync-options: Delete=false,Prune=false
    helm.sh/resource-policy: keep
  labels:
    app.kubernetes.io/instance: gpulease
    app.kubernetes.io/name: gpulease
    app.kubernetes.io/version: 0.1.0
  name: gpuquotas.gpulease.io
spec:
  group: gpulease.io
  names:
    categories:
    - gpu
    kind: GPUQuota
    listKind: GPUQuotaList
    plural: gpuquotas
    shortNames:
    - gq
    singular: gpuquota
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.memory
      name: Memory
      type: string
    - jsonPath: .status.usedMiB
      name: Used MiB
      type: integer
    - jsonPath: .spec.leases
      name: Leases
      type: integer
    - jsonPath: .status.usedLeases
      name: Used leases
      type: integer
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: Limits the GPU memory and the number of leases in a namespace.
          All quotas in a namespace apply.
        properties:
          spec:
            description: The limits. Lowering one stops new grants and evicts nothing.
            properties:
              leases:
                description: How many pods and reservations may hold GPUs at once;
                  0 allows none.
                minimum: 0
                type: integer
              memory:
                description: GPU memory over all cards, such as 80Gi, spelled as on
                  a pod; 0 allows none.
                maxLength: 24
                x-kubernetes-int-or-string: true
              preemptWithin:
                description: When it is full, its holders that have yielded or have
                  a lower priority give way.
                type: boolean
            type: object
            x-kubernetes-validations:
            - message: set memory, leases or both
              rule: has(self.memory) || has(self.leases)
          status:
            description: What is charged. Written by gpulease.
            properties:
              amendmentId:
                description: The last resize that was charged. Writing it keeps a
                  sweep from undoing that.
                type: string
              charges:
                additionalProperties:
                  type: integer
                description: MiB by grant id.
                type: object
                x-kubernetes-map-type: atomic
              requires:
                description: Features that a process must know before it may write
                  this object. One that lacks any sets the object aside.
                items:
                  type: string
                type: array
                x-kubernetes-list-type: atomic
              swept:
                description: Whether the grants older than this quota are counted.
                  Until then it admits nothing.
                type: boolean
              usedLeases:
                description: The number of charges.
                type: integer
              usedMiB:
                description: The sum of the charges.
                type: integer
            type: object
            x-kubernetes-preserve-unknown-fields: true
        required:
        - spec
        type: object
    served: true
    storage: true
    subresources:
      status: {}
---
# Source: gpulease/templates/crds.yaml
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  annotations:
    argocd.argoproj.io/sync-options: Delete=false,Prune=false
    helm.sh/resource-policy: keep
  labels:
    app.kubernetes.io/instance: gpulease
    app.kubernetes.io/name: gpulease
    app.kubernetes.io/version: 0.1.0
  name: gputeams.gpulease.io
spec:
  group: gpulease.io
  names:
    categories:
    - gpu
    kind: GPUTeam
    listKind: GPUTeamList
    plural: gputeams
    shortNames:
    - gt
    singular: gputeam
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.guaranteed
      name: Guaranteed
      type: string
    - jsonPath: .status.used
      name: Used
      type: string
    - jsonPath: .status.borrowed
      name: Borrowed
      type: string
    - jsonPath: .status.waiting
      name: Waiting
      type: integer
    - jsonPath: .status.conditions[?(@.type=="Ready")].reason
      name: Status
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    - jsonPath: .status.conditions[?(@.type=="Ready")].message
      name: Message
      priority: 1
      type: string
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: Some namespaces, and the cards that they are guaranteed and may
          have at most.
        properties:
          spec:
            description: The terms. Lowering a limit stops new grants and evicts nothing.
            properties:
              defaults:
                description: For new pods and reservations that do not say.
                properties:
                  movable:
                    description: Whether the pods of ReplicaSets and StatefulSets
                      may be moved.
                    type: boolean
                  park:
                    description: Whether pods are parked instead of evicted.
                    type: boolean
                  ttl:
                    description: Such as 8h.
                    maxLength: 24
                    type: string
                  yieldWhenIdle:
                    description: Such as 30m.
                    maxLength: 24
                    type: string
                type: object
              gpus:
                description: A card counts under the first entry that matches it.
                  Others are borrowed, with no limit.
                items:
                  properties:
                    guaranteed:
                      description: Cards that it may reclaim, and keeps. A share counts
                        as its fraction of a card.
                      maximum: 1000000
                      minimum: 0
                      type: number
                    limit:
                      description: The most cards that it may hold. Unset means no
                        limit.
                      maximum: 1000000
                      minimum: 0
                      type: number
                    models:
                      description: They match whole words in any case. Unset means
                        any model.
                      items:
                        maxLength: 128
                        pattern: ^[A-Za-z0-9][A-Za-z0-9 ._()+/-]*$
                        type: string
                      maxItems: 32
                      type: array
                  type: object
                  x-kubernetes-validations:
                  - message: guaranteed is above limit; the limit counts guaranteed
                      and borrowed cards together
                    rule: '!has(self.guaranteed) || !has(self.limit) || self.guaranteed
                      <= self.limit'
                maxItems: 32
                type: array
              maxTtl:
                description: The longest ttl. A request without one gets it.
                maxLength: 24
                type: string
              namespaceSelector:
                description: Its further namespaces, by their labels.
                properties:
                  matchExpressions:
                    description: Tests that must all hold.
                    items:
                      properties:
                        key:
                          description: The label.
                          type: string
                        operator:
                          description: How it is tested.
                          enum:
                          - In
                          - NotIn
                          - Exists
                          - DoesNotExist
                          type: string
                        values:
                          description: For In and NotIn.
                          items:
                            type: string
                          type: array
                      required:
                      - key
                      - operator
                      type: object
                    type: array
                  matchLabels:
                    additionalProperties:
                      type: string
                    description: Labels that must all be there.
                    type: object
                type: object
                x-kubernetes-map-type: atomic
              namespaces:
                description: Its namespaces. One that two teams claim belongs to the
                  older.
                items:
                  maxLength: 63
                  pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?$
                  type: string
                maxItems: 1000
                type: array
              weight:
                description: Its share of what is borrowed, against other teams' weights;
                  1 if unset.
                maximum: 1000000
                minimum: 0.001
                type: number
            type: object
            x-kubernetes-validations:
            - message: say who is in the team, with namespaces, namespaceSelector
                or both
              rule: has(self.namespaces) || has(self.namespaceSelector)
          status:
            description: What it holds. Written by gpulease.
            properties:
              amendmentId:
                description: The last resize that was charged. Writing it keeps a
                  sweep from undoing that.
                type: string
              borrowed:
                description: Of those, the borrowed ones.
                type: string
              charges:
                additionalProperties:
                  additionalProperties:
                    type: integer
                  type: object
                  x-kubernetes-map-type: atomic
                description: Millionths of a card, by grant id and model. Kept only
                  while it has a limit.
                type: object
                x-kubernetes-map-type: atomic
              conditions:
                description: Ready, which is false for NamespaceConflict, UnknownNamespace,
                  UnknownModel or Oversubscribed.
                items:
                  properties:
                    lastTransitionTime:
                      description: When the status last changed.
                      format: date-time
                      type: string
                    message:
                      description: Why, in a sentence.
                      type: string
                    observedGeneration:
                      description: The generation that it was judged on.
                      type: integer
                    reason:
                      description: Why, in one word.
                      type: string
                    status:
                      description: True or False.
                      type: string
                    type:
                      description: Which condition.
                      type: string
                  required:
                  - type
                  - status
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                type: array
                x-kubernetes-list-type: atomic
              gpus:
                description: The figures for each entry.
                items:
                  properties:
                    borrowed:
                      description: Of those, the borrowed ones.
                      type: string
                    guaranteed:
                      description: The cards that it is guaranteed.
                      type: string
                    limit:
                      description: The most that it may hold.
                      type: string
                    models:
                      description: As in the spec.
                      items:
                        type: string
                      type: array
                      x-kubernetes-list-type: atomic
                    used:
                      description: The cards that it holds.
                      type: string
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                type: array
                x-kubernetes-list-type: atomic
              guaranteed:
                description: Its guarantees, in words.
                type: string
              namespaces:
                description: The first 100 of those that it has.
                items:
                  type: string
                type: array
                x-kubernetes-list-type: atomic
              requires:
                description: Features that a process must know before it may write
                  this object. One that lacks any sets the object aside.
                items:
                  type: string
                type: array
                x-kubernetes-list-type: atomic
              swept:
                description: Whether the grants older than its limits are counted.
                  Until then they admit nothing.
                type: boolean
              used:
                description: The cards that it holds, in words.
                type: string
              waiting:
                description: Its Pending leases.
                type: integer
            type: object
            x-kubernetes-preserve-unknown-fields: true
        required:
        - spec
        type: object
    served: true
    storage: true
    subresources:
      status: {}
