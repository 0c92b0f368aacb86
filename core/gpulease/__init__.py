"""The rules, the API access and the grant protocol that every service shares."""
