"""The node's side of elastic memory: it asks for a growth when an allocation waits, and gives unused room back."""
