"""Loop transformations: split, fuse, reorder, loop fusion and thread binding."""
