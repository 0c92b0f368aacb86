"""Which cards the node offers."""
