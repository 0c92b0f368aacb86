"""The cap's library, against a stand-in for NVIDIA's kernel driver."""
