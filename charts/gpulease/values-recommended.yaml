# For a new install. These are off by default, since a pod written without them may size itself by the whole card.
cap:
  default: true
  translated: true
# It takes effect only for pods with gpulease.io/park.
parking:
  enabled: true
# PodGroups and LeaderWorkerSets that ask for GPUs start whole.
gangs:
  otherMarkers: true
