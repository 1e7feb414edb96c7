"""Loop transformations. Read `split_fuse_reorder`, `bind`, `merge` (loop fusion) and `block_layout`."""
