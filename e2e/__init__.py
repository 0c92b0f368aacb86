"""Tests of an installed chart on a real node. Run them with `make e2e`."""
