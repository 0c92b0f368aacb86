"""What becomes of a deleted node's ledger."""
