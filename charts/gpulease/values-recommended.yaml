# For a new install. These are off by default, since a pod written without them may size itself by the whole card.
cap:
  default: true
  translated: true
