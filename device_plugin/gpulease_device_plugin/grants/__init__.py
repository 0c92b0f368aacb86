"""A grant's life on its node: adopting it, letting its containers start, and releasing it."""
