"""What a rule is, and the driver that applies a list of them.

Read `rule`, `apply`, and `prepare` with its `inlining`. `anchors`, `loop_helpers` and `speculation` are for rules to
call, and `for_block` narrows one to a single kernel.
"""
