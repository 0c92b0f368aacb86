"""`top`: the cluster as data (`picture`), that data as lines (`screen`), and both kept current (`show`)."""
