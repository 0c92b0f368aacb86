"""Options and help texts. Each command imports its work only when it runs: the API client takes 0.5 s to load."""
