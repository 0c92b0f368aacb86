# Written by `make manifests` from the structs in core/gpulease/model. Do not edit.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: gpuledgers.gpulease.io
spec:
  group: gpulease.io
  scope: Cluster
  names:
    kind: GPULedger
    listKind: GPULedgerList
    plural: gpuledgers
    singular: gpuledger
    shortNames:
    - gld
    categories:
    - gpu
  versions:
  - name: v1alpha1
    served: true
    storage: true
    subresources:
      status: {}
    additionalPrinterColumns:
    - name: GPUs
      type: integer
      jsonPath: .status.gpuCount
    - name: Memory MiB
      type: integer
      jsonPath: .status.memoryMiB
    - name: Booked MiB
      type: integer
      jsonPath: .status.bookedMiB
    - name: Grants
      type: integer
      jsonPath: .status.grantCount
    - name: Cordon
      type: string
      jsonPath: .spec.cordon
    - name: Drain
      type: string
      jsonPath: .spec.drain
    - name: Closed
      type: string
      jsonPath: .status.closed
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
    schema:
      openAPIV3Schema:
        description: One node's cards and every grant on them; the only authority on GPU memory. Named as its node.
        type: object
        properties:
          spec:
            description: What an admin asks of the node.
            type: object
            properties:
              cordon:
                description: Stops new grants.
                type: object
                properties:
                  node:
                    description: Every card of the node.
                    type: boolean
                  gpus:
                    description: Single cards, by UUID.
                    type: array
                    items:
                      type: string
                      maxLength: 128
                    maxItems: 256
                  deadline:
                    description: 'For a drain: disruption budgets are honoured until this time, and pods are deleted after
                      it.'
                    type: string
                    format: date-time
                x-kubernetes-validations:
                - rule: (has(self.node) && self.node) || (has(self.gpus) && size(self.gpus) > 0)
                  message: set node to true or list UUIDs in gpus; to clear it, remove the whole field
              drain:
                description: Stops new grants and evicts the holders. Removing it cancels what has not happened yet.
                type: object
                properties:
                  node:
                    description: Every card of the node.
                    type: boolean
                  gpus:
                    description: Single cards, by UUID.
                    type: array
                    items:
                      type: string
                      maxLength: 128
                    maxItems: 256
                  deadline:
                    description: 'For a drain: disruption budgets are honoured until this time, and pods are deleted after
                      it.'
                    type: string
                    format: date-time
                x-kubernetes-validations:
                - rule: (has(self.node) && self.node) || (has(self.gpus) && size(self.gpus) > 0)
                  message: set node to true or list UUIDs in gpus; to clear it, remove the whole field
              emptySince:
                description: Stops new grants and moves the node's pods to other nodes. The operator removes it once the node
                  is empty, or once it cannot be emptied.
                type: string
                format: date-time
          status:
            description: The books. Written by gpulease, always conditional on the resourceVersion.
            type: object
            x-kubernetes-preserve-unknown-fields: true
            properties:
              gpus:
                description: The cards.
                type: array
                x-kubernetes-list-type: atomic
                items:
                  type: object
                  required:
                  - uuid
                  - index
                  - model
                  - memoryMiB
                  x-kubernetes-preserve-unknown-fields: true
                  properties:
                    uuid:
                      description: The driver's UUID.
                      type: string
                    index:
                      description: The driver's index. The MIG instances of GPU 0 count from 100, and those of GPU 1 from
                        200.
                      type: integer
                    model:
                      description: The product name.
                      type: string
                    memoryMiB:
                      description: What can be granted; the total less the driver's reserve and the margin.
                      type: integer
                    totalMiB:
                      description: The whole card.
                      type: integer
                    unaccountedMiB:
                      description: Memory in use that no grant covers. It is subtracted from the free room.
                      type: integer
                    usedMiB:
                      description: Memory in use on this card, where it is known. Written when it changes notably.
                      type: integer
                    utilisation:
                      description: Percent of the time that any kernel ran lately. Written when it changes notably.
                      type: integer
                    health:
                      description: Only a Healthy card takes grants. The holders of a Failed one are evicted.
                      type: string
                      enum:
                      - Healthy
                      - Failed
                      - Unknown
                      - Excluded
                    reason:
                      description: Why it is not Healthy.
                      type: string
                    nvlink:
                      description: The indexes of the cards that it reaches over NVLink.
                      type: array
                      x-kubernetes-list-type: atomic
                      items:
                        type: integer
                    switch:
                      description: Of the others, those that it reaches through PCIe switches alone.
                      type: array
                      x-kubernetes-list-type: atomic
                      items:
                        type: integer
                    numa:
                      description: Of the rest, those on its NUMA node.
                      type: array
                      x-kubernetes-list-type: atomic
                      items:
                        type: integer
                    mig:
                      description: Set for a MIG instance.
                      type: object
                      required:
                      - parent
                      - profile
                      - parentMiB
                      x-kubernetes-preserve-unknown-fields: true
                      properties:
                        parent:
                          description: The UUID of its GPU, which is listed too and takes no grants.
                          type: string
                        profile:
                          description: Such as 1g.10gb.
                          type: string
                        parentMiB:
                          description: The size of its GPU. A team is charged the share of that.
                          type: integer
                    selfTestMiB:
                      description: The part of unaccountedMiB that the node's self-test has booked, while it runs.
                      type: integer
                    excess:
                      description: The parts of unaccountedMiB that pods use beyond their grants, or without one. Such a pod
                        is evicted when it is in somebody's way.
                      type: array
                      x-kubernetes-list-type: atomic
                      items:
                        type: object
                        required:
                        - holder
                        - memoryMiB
                        - since
                        x-kubernetes-preserve-unknown-fields: true
                        properties:
                          holder:
                            description: The pod.
                            type: object
                            required:
                            - kind
                            - namespace
                            - name
                            - uid
                            x-kubernetes-preserve-unknown-fields: true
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
                          memoryMiB:
                            description: How much.
                            type: integer
                          since:
                            description: Since when.
                            type: string
                            format: date-time
              grants:
                description: Who holds what.
                type: array
                x-kubernetes-list-type: atomic
                items:
                  type: object
                  required:
                  - id
                  - holder
                  - devices
                  x-kubernetes-preserve-unknown-fields: true
                  properties:
                    id:
                      description: Names one attempt, and is never used again.
                      type: string
                    holder:
                      description: The pod or reservation.
                      type: object
                      required:
                      - kind
                      - namespace
                      - name
                      - uid
                      x-kubernetes-preserve-unknown-fields: true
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
                    devices:
                      description: Its part of each card.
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
                    grantedAt:
                      description: When it was added.
                      type: string
                      format: date-time
                    priority:
                      description: The holder's priority.
                      type: integer
                    reservation:
                      description: The id of the reservation's grant that this one is inside.
                      type: string
                    expiresAt:
                      description: When its ttl ends.
                      type: string
                      format: date-time
                    yieldAfterSeconds:
                      description: How long it may be idle before it yields.
                      type: integer
                    closing:
                      description: Why this reservation takes no new pods.
                      type: string
                    stranded:
                      description: It was told to stop on a node that is down; still booked, no longer charged.
                      type: boolean
                    idleSince:
                      description: Its last GPU work. Set only once it has yielded.
                      type: string
                      format: date-time
                    quietSince:
                      description: Its last GPU work, once that is devicePlugin.idleAfter ago. It only informs.
                      type: string
                      format: date-time
                    overBudgetSince:
                      description: Since when it uses more than it was granted.
                      type: string
                      format: date-time
                    capBypassedSince:
                      description: Since when the driver shows more for its pod than the cap has counted.
                      type: string
                      format: date-time
                    capBypassed:
                      description: By how much, and under which driver.
                      type: string
                    amendment:
                      description: A resize that is not over. Its lists are in the order of devices, where memoryMiB is the
                        largest size that the holder may be using.
                      type: object
                      required:
                      - id
                      - sizesMiB
                      x-kubernetes-preserve-unknown-fields: true
                      properties:
                        id:
                          description: Names one attempt, and is never used again.
                          type: string
                        sizesMiB:
                          description: The sizes that the holder is committed to, and capped at.
                          type: array
                          x-kubernetes-list-type: atomic
                          items:
                            type: integer
                        targetMiB:
                          description: The sizes that it is to get. Gone once that is decided.
                          type: array
                          x-kubernetes-list-type: atomic
                          items:
                            type: integer
                        bookedBeforeMiB:
                          description: What a rollback books again.
                          type: array
                          x-kubernetes-list-type: atomic
                          items:
                            type: integer
                        startedAt:
                          description: When it was booked.
                          type: string
                          format: date-time
                        inUse:
                          description: The node has measured more than a smaller size in use, and keeps that booked.
                          type: boolean
                    parking:
                      description: The pod has offered to be parked. While it is, devices books nothing.
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                      properties:
                        state:
                          description: Awake, Parking, Parked or Lost.
                          type: string
                        id:
                          description: Names the last time that it was told to park.
                          type: string
                        reason:
                          description: Why that was.
                          type: string
                        message:
                          description: The last thing that happened.
                          type: string
                        since:
                          description: When it came into this state.
                          type: string
                          format: date-time
                        sizesMiB:
                          description: What it gets back when it wakes, in the order of devices.
                          type: array
                          x-kubernetes-list-type: atomic
                          items:
                            type: integer
                        compute:
                          description: The compute that it gets back.
                          type: integer
                        wakeAt:
                          description: Since when it wants to wake.
                          type: string
                          format: date-time
                        held:
                          description: Only its owner wakes it.
                          type: boolean
                        order:
                          description: The id of the last order in its lease that was dealt with.
                          type: string
                        obstacle:
                          description: Why it cannot be parked now.
                          type: string
                        failure:
                          description: Why the last try to park or wake it failed.
                          type: string
                        mayPreempt:
                          description: False if its PriorityClass lets its wake displace nobody.
                          type: boolean
                        workedAt:
                          description: Its last GPU work before it was last told to park.
                          type: string
                          format: date-time
                        awaySince:
                          description: Since when it is off its cards and free to return. Unset while it is held.
                          type: string
                          format: date-time
                        grewAt:
                          description: When it last booked more memory.
                          type: string
                          format: date-time
                        holdsMiB:
                          description: The least that it can be restored into, in the order of devices.
                          type: array
                          x-kubernetes-list-type: atomic
                          items:
                            type: integer
                        copiedMiB:
                          description: What its last parking copied to host RAM, in the order of devices.
                          type: array
                          x-kubernetes-list-type: atomic
                          items:
                            type: integer
                        parkMs:
                          description: How long its last parking took, in milliseconds.
                          type: integer
                        restoreMs:
                          description: How long its last restore took, in milliseconds.
                          type: integer
                        resumedAt:
                          description: The last few times that it went back to work after it had yielded.
                          type: array
                          x-kubernetes-list-type: atomic
                          items:
                            type: string
                            format: date-time
                        busySince:
                          description: Since when it works without a pause. Set after 30 s, for a controller's pod.
                          type: string
                          format: date-time
                    gang:
                      description: For the place of a gang's member, how many members the gang has.
                      type: integer
                    library:
                      description: What the cap's library does in its pod, of Caps, Watches and Absent. It never changes.
                      type: string
                    uncapped:
                      description: Why a pod that is capped by default, or that may yield, has not got the cap's library.
                      type: string
                    sandboxed:
                      description: Its pod runs under gVisor or Kata, where the node cannot see it work.
                      type: boolean
                    elastic:
                      description: Set for a pod with max-memory.
                      type: object
                      required:
                      - certainMiB
                      - maxMiB
                      x-kubernetes-preserve-unknown-fields: true
                      properties:
                        certainMiB:
                          description: The least that it has.
                          type: array
                          x-kubernetes-list-type: atomic
                          items:
                            type: integer
                        maxMiB:
                          description: The most that it may grow to.
                          type: array
                          x-kubernetes-list-type: atomic
                          items:
                            type: integer
                        wantedMiB:
                          description: The sizes that its node asks for.
                          type: array
                          x-kubernetes-list-type: atomic
                          items:
                            type: integer
                        heldSince:
                          description: Since when an allocation waits for those.
                          type: string
                          format: date-time
                        refusal:
                          description: Why that allocation was refused.
                          type: string
                    admittedMiB:
                      description: What Kueue has admitted it with on each card. It may not grow past that.
                      type: integer
                    succeeds:
                      description: For the replacement of a pod that was moved, the id of that pod's grant.
                      type: string
                    movedAt:
                      description: When that move began.
                      type: string
                      format: date-time
                    peakMiB:
                      description: The most that the cap's library has counted on one card.
                      type: integer
              nominations:
                description: Room kept for a waiting request, oldest first. Only it, or a higher priority, may take that room.
                type: array
                x-kubernetes-list-type: atomic
                items:
                  type: object
                  required:
                  - id
                  - holder
                  - devices
                  - priority
                  - createdAt
                  x-kubernetes-preserve-unknown-fields: true
                  properties:
                    id:
                      description: Names the nomination.
                      type: string
                    holder:
                      description: The pod or lease. For a growth or a wake, its UID ends in /growth.
                      type: object
                      required:
                      - kind
                      - namespace
                      - name
                      - uid
                      x-kubernetes-preserve-unknown-fields: true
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
                    devices:
                      description: The room.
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
                    priority:
                      description: The request's priority.
                      type: integer
                    createdAt:
                      description: When it was made.
                      type: string
                      format: date-time
                    reason:
                      description: Why it was made.
                      type: string
                      enum:
                      - Preemption
                      - Starvation
                      - Quota
                    victims:
                      description: The ids of the grants to evict.
                      type: array
                      x-kubernetes-list-type: atomic
                      items:
                        type: string
                    moved:
                      description: Those of the victims that are moved. Each has a move with this id.
                      type: array
                      x-kubernetes-list-type: atomic
                      items:
                        type: string
                    guaranteed:
                      description: Its team is guaranteed the room. It then ranks above any priority.
                      type: boolean
                    target:
                      description: For Quota, whose victims make room in a quota or a team, the node of its devices.
                      type: string
                    parts:
                      description: For a gang, on how many nodes it is under this id. Nobody is evicted for fewer.
                      type: integer
                    waitingSince:
                      description: For Starvation, when the request was made. An older one may replace it.
                      type: string
                      format: date-time
                    keepsNode:
                      description: Its victims also make room in CPU or RAM, so no new pod takes any of the node's cards.
                      type: boolean
              moves:
                description: Room kept for the replacements of pods that are being moved.
                type: array
                x-kubernetes-list-type: atomic
                items:
                  type: object
                  required:
                  - id
                  - pod
                  - grantId
                  - source
                  - lineage
                  - devices
                  - createdAt
                  x-kubernetes-preserve-unknown-fields: true
                  properties:
                    id:
                      description: That of the waiter's nomination, if it has one. All moves for one waiter share it.
                      type: string
                    pod:
                      description: The pod that is moved.
                      type: object
                      required:
                      - kind
                      - namespace
                      - name
                      - uid
                      x-kubernetes-preserve-unknown-fields: true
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
                    grantId:
                      description: Its grant.
                      type: string
                    source:
                      description: Its node.
                      type: string
                    lineage:
                      description: Names its controller and its request. The next pod that has both is its replacement.
                      type: string
                    devices:
                      description: The room.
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
                    createdAt:
                      description: When the room was set aside.
                      type: string
                      format: date-time
                    waiter:
                      description: Whom it is moved for, which may be itself. Unset if it is to empty its node.
                      type: object
                      required:
                      - kind
                      - namespace
                      - name
                      - uid
                      x-kubernetes-preserve-unknown-fields: true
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
                    begunAt:
                      description: When the operator decided to evict the pod.
                      type: string
                      format: date-time
                    goneAt:
                      description: When the pod was gone.
                      type: string
                      format: date-time
              refusals:
                description: Pods bound to this node that have no grant and cannot be adopted. They are evicted.
                type: array
                x-kubernetes-list-type: atomic
                items:
                  type: object
                  required:
                  - holder
                  - message
                  x-kubernetes-preserve-unknown-fields: true
                  properties:
                    holder:
                      description: The pod.
                      type: object
                      required:
                      - kind
                      - namespace
                      - name
                      - uid
                      x-kubernetes-preserve-unknown-fields: true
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
                    message:
                      description: Why.
                      type: string
              closed:
                description: Why the node's plugin allows no new grants.
                type: string
              features:
                description: What the node offers, of cap, park and elastic.
                type: array
                x-kubernetes-list-type: atomic
                items:
                  type: string
              selfTests:
                description: The last self-test of each model of card. A failure takes cap or park out of the features.
                type: array
                x-kubernetes-list-type: atomic
                items:
                  type: object
                  required:
                  - driver
                  - model
                  - build
                  - testedAt
                  x-kubernetes-preserve-unknown-fields: true
                  properties:
                    driver:
                      description: The driver's version.
                      type: string
                    model:
                      description: The card's product name.
                      type: string
                    build:
                      description: Names the build of the cap's library.
                      type: string
                    testedAt:
                      description: When it ended.
                      type: string
                      format: date-time
                    triedParking:
                      description: Unset if parking was off, so that only the cap was tried.
                      type: boolean
                    capFailure:
                      description: Why the cap does not work. Unset if it does.
                      type: string
                    parkFailure:
                      description: Why parking does not work. Unset if it does.
                      type: string
                    failures:
                      description: How many tests in a row have failed. The wait for the next one grows with it.
                      type: integer
              requires:
                description: Features that a process must know before it may write this object. One that lacks any sets it
                  aside.
                type: array
                x-kubernetes-list-type: atomic
                items:
                  type: string
              gpuCount:
                description: The number of cards.
                type: integer
              grantCount:
                description: The number of grants.
                type: integer
              memoryMiB:
                description: Grantable memory over all cards.
                type: integer
              bookedMiB:
                description: Granted memory over all cards.
                type: integer
