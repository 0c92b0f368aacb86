{{/* It has one key for each field of gpulease.settings.Settings. */}}
{{- define "gpulease.settings" -}}
{{- with .Values -}}
{{- dict
  "apiQps" .api.qps
  "apiBurst" .api.burst
  "schedulerName" (include "gpulease.schedulerName" $)
  "runtimeClassName" (.runtimeClassName | default "")
  "deviceNamePrefix" (.deviceNamePrefix | default "")
  "tolerations" (.tolerations | default list)
  "hamiMemoryUnitMiB" .translate.hamiMemoryUnitMiB
  "volcanoMemoryUnitMiB" .translate.volcanoMemoryUnitMiB
  "kaiMemoryUnitMiB" .translate.kaiMemoryUnitMiB
  "gpushareMemoryUnitMiB" .translate.gpushareMemoryUnitMiB
  "preemption" .preemption.enabled
  "starvationAfter" .queue.starvationAfter
  "starvationHold" .queue.starvationHold
  "maxWaiters" .queue.maxWaiters
  "settleAfter" .leases.settleAfter
  "sweepInterval" .leases.sweepInterval
  "expiryWarning" .leases.expiryWarning
  "evictionGrace" .leases.evictionGrace
  "nodeLostAfter" .leases.nodeLostAfter
  "leaseRetention" .leases.retention
  "ledgerRetention" .leases.ledgerRetention
  "overusePolicy" .overuse.policy
  "overuseGrace" .overuse.grace
  "overuseExemptNamespaces" .overuse.exemptNamespaces
  "slots" .devicePlugin.slots
  "marginMiB" .devicePlugin.marginMiB
  "unifiedMemoryMiB" .devicePlugin.unifiedMemoryMiB
  "probeInterval" .devicePlugin.probeInterval
  "probeTimeout" .devicePlugin.probeTimeout
  "serialStart" .serialStart.default
  "serialStartTimeout" .serialStart.timeout
  "maxTerminationGrace" .leases.maxTerminationGrace
  "restoreGrace" .leases.restoreGrace
  "capDefault" .cap.default
  "capTranslated" .cap.translated
  "parkingEnabled" .parking.enabled
  "parkingTimeout" .parking.timeout
  "wakeDeadline" .parking.wakeDeadline
  "parkingTurn" .parking.turn
  "returnFor" .parking.returnFor
  "moveInterval" .moves.interval
  "defrag" .moves.defrag
  "gangStartDeadline" .gangs.startDeadline
  "gangTopologyLabel" .gangs.topologyLabel
  "gangOtherMarkers" .gangs.otherMarkers
  "autoscaler" .autoscaling.autoscaler
  "nodeShapes" .autoscaling.nodeShapes
  "nodeStartupTimeout" .autoscaling.startupTimeout
  "standInResource" .autoscaling.standInResource
  "ownNamespace" $.Release.Namespace
  "migEnabled" .mig.enabled
  "contextMiB" .contextMiB
  "delivery" .delivery
  "driverDir" .driverDir
  "idleAfter" .devicePlugin.idleAfter
  "prices" .prices.perCardHour
  "currency" .prices.currency
  "ignoredXids" .devicePlugin.ignoredXids
  "fatalXids" .devicePlugin.fatalXids
  | toPrettyJson -}}
{{- end -}}
{{- end }}
