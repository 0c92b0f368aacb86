"""Why a holder must stop, and how its pods are stopped."""
