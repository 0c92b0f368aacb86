"""Deciding who gets which room, from the caches: for the extender's pods and the operator's reservations alike."""
