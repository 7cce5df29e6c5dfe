"""The bodies, replies and errors of the OpenAI API, for the HTTP door and for jobs."""
