"""The wire format shared by the server and `Guard.remote`: OpenAI's APIs plus provenance."""
