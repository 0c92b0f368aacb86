"""The plugin's side of the cap."""
