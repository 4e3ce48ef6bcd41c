"""Implements the optional node agent, which copies notices from cloud metadata to the Node."""
