"""How collators read rows that are not plain dicts, and Arrow tables in place."""
