"""The database at the configuration's `state`: its tables, stored responses and backups."""
