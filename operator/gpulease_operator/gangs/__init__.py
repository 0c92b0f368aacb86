"""The lease that holds the places of a gang's members."""
