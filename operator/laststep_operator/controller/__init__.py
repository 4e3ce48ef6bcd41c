"""Everything that knows the shape of Kubernetes objects or talks to the API server."""
