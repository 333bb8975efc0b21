"""The compiler in the service of eager code: whole layers and updates as single calls."""
