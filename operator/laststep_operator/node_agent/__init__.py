"""The opt-in node agent: it copies notices from cloud metadata to the Node."""
