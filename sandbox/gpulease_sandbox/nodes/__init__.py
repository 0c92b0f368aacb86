"""The simulated nodes: a stand-in kubelet, and the real node agent over cards that exist only here."""
