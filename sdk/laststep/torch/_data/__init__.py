"""`Loader`, and what makes other libraries' data loaders resumable."""
