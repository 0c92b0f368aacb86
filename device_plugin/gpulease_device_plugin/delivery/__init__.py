"""What a container is given besides its variables: its cards under `cdi` and `devices`, and the cap."""
