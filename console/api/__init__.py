"""The REST API. One module a subject, each a thin door into the services that the pages call."""
