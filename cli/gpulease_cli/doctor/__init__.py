"""`doctor`: checks that each give findings, and never stop one another."""
