"""A node tries the cap and parking on its own driver and cards, before it offers them."""
