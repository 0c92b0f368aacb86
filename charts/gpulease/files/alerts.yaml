# Every operator replica reports the same figures, so they are combined with max. docs/monitoring.md lists the labels
# that a scrape must add.
groups:
  - name: gpulease-services
    rules:
      - alert: GPULeaseServiceDown
        expr: absent(up{job="gpulease", component="webhook"} == 1)
        for: 5m
        labels: {severity: critical, component: webhook}
        annotations:
          summary: No gpulease webhook answers, so new GPU pods are refused.
          description: Run `kubectl gpulease doctor`.
      - alert: GPULeaseServiceDown
        expr: absent(up{job="gpulease", component="scheduler"} == 1)
        for: 5m
        labels: {severity: critical, component: scheduler}
        annotations:
          summary: No gpulease extender answers, so new GPU pods stay Pending.
          description: Run `kubectl gpulease doctor`.
      - alert: GPULeaseServiceDown
        expr: absent(up{job="gpulease", component="operator"} == 1)
        for: 5m
        labels: {severity: critical, component: operator}
        annotations:
          summary: No gpulease operator answers, so no lease expires and no quota is given back.
          description: Run `kubectl gpulease doctor`. The alerts on cards and waiters are silent meanwhile.
      - alert: GPULeasePluginDown
        expr: max by (node) (up{job="gpulease", component="device-plugin"}) == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The device plugin on {{ $labels.node }} does not answer.
          description: No GPU container can start there, and no memory is freed. Read the log of the plugin's pod.
      - alert: GPULeaseBindsFailing
        expr: sum(rate(gpulease_bind_failures_total[10m])) > sum(rate(gpulease_grants_total{kind="Pod"}[10m]))
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: More binds of GPU pods fail than succeed.
          description: The extender's log gives each cause. Look for an admission policy that refuses its pod patch.
      - alert: GPULeaseFilterSlow
        expr: >-
          histogram_quantile(0.99, sum by (le) (rate(gpulease_verb_duration_seconds_bucket{verb="filter"}[10m])))
          > 0.25
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The extender takes {{ $value | humanizeDuration }} to filter a pod, and all others wait behind it.
          description: Give it more CPU in scheduler.extenderResources.
      - alert: GPULeaseObjectSetAside
        expr: max by (resource) (gpulease_set_aside_objects) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: A gpulease process cannot read {{ $value }} {{ $labels.resource }}, and grants and frees nothing there.
          description: Its log names them. A later version most likely wrote them, so finish the upgrade.
      - alert: GPULeaseCertificateExpiring
        expr: min(gpulease_webhook_certificate_expiry_timestamp_seconds > 0) - time() < 7 * 86400
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The webhook has not renewed its certificate, which expires within a week.
          description: Its log says why it cannot write the Secret gpulease-webhook-tls.
  - name: gpulease-cards
    rules:
      - alert: GPULeaseCardOverbooked
        expr: max by (node, uuid) (gpulease_gpu_booked_bytes - gpulease_gpu_capacity_bytes) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Grants on {{ $labels.uuid }} of {{ $labels.node }} exceed what the card can grant.
          description: Its capacity has shrunk, as when devicePlugin.marginMiB is raised. End one of its leases.
      - alert: GPULeaseCardUnhealthy
        # A card without capacity is left out on purpose, such as one in MIG mode.
        expr: max by (node, uuid) (gpulease_gpu_healthy and gpulease_gpu_capacity_bytes > 0) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.uuid }} of {{ $labels.node }} is not healthy and takes no pods."
          description: "`kubectl describe gpuledger {{ $labels.node }}` gives the reason."
      - alert: GPULeaseNodeClosed
        expr: max by (node) (gpulease_ledger_closed) == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.node }} grants no GPU memory."
          description: "`kubectl describe gpuledger {{ $labels.node }}` gives the reason."
      - alert: GPULeaseSelfTestFailed
        expr: max by (node) (gpulease_self_test_failed) == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.node }} has failed its self-test, so it lacks parking, and perhaps the cap."
          description: "`kubectl gpulease doctor` gives the cause."
      - alert: GPULeaseUnaccountedMemory
        expr: max by (node, uuid) (gpulease_gpu_unaccounted_bytes / (gpulease_gpu_capacity_bytes > 0)) > 0.1
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of {{ $labels.uuid }} on {{ $labels.node }} is used without a grant."
          description: Look for a host process, a pod that bypasses gpulease, or one over its budget.
  - name: gpulease-teams
    rules:
      - alert: GPULeaseOverBudget
        expr: max by (namespace) (gpulease_over_budget_leases) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Pods in {{ $labels.namespace }} use more GPU memory than they were granted.
          description: Their leases have the condition OverBudget. Raise their gpulease.io/memory.
      - alert: GPULeaseLongWait
        expr: max by (namespace) (gpulease_longest_wait_seconds) > 3600
        for: 5m
        labels: {severity: info}
        annotations:
          summary: A request in {{ $labels.namespace }} has waited {{ $value | humanizeDuration }} for a GPU.
          description: "`kubectl get gpuleases -n {{ $labels.namespace }}` gives the reason."
      - alert: GPULeaseCannotWake
        expr: max by (namespace) (gpulease_longest_stall_seconds{purpose="wake"}) > 600
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: A parked pod in {{ $labels.namespace }} has hung for {{ $value | humanizeDuration }}, waiting to wake.
          description: "`kubectl gpulease why -n {{ $labels.namespace }}` says who is in its way."
      - alert: GPULeaseCannotGrow
        expr: max by (namespace) (gpulease_longest_stall_seconds{purpose="grow"}) > 3600
        for: 5m
        labels: {severity: info}
        annotations:
          summary: A resize in {{ $labels.namespace }} has waited {{ $value | humanizeDuration }} for room.
          description: "`kubectl gpulease why -n {{ $labels.namespace }}` gives the reason."
