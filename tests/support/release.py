"""The commit that the tests upgrade from."""

LAST_RELEASE = "85d40fa"
