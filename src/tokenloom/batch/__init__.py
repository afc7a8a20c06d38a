"""A file of requests in, and a file of answers out, in the format of OpenAI's Batch API."""
