"""What each hardware instruction means, as a test on loops. Primitives and the emitter both ask here.

Start at `match_intrinsic`, which tests a `nest`: a product by `match_fragments`, a copy by `match_copy` and
`match_im2col`. `match_pipeline` says when the copies may run ahead.
"""
