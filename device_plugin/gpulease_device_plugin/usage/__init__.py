"""What holders do with their grants: how much they use, and whether they are idle."""
