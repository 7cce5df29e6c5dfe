"""The database at the configuration's `state`: its tables, and the responses that it keeps."""
