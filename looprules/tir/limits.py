"""How large a program may be. Each limit is far above real use, and passing it gives a quick refusal."""

MAX_TEXT = 4_000_000  # characters in a script
MAX_BLOCKS = 10_000  # in one function
MAX_RANK = 32

# Passes recurse over statements and expressions with a few Python frames for each level, and
# Python allows 1,000 frames in all.
MAX_NESTING = 64
MAX_EXPR_DEPTH = 128
# Counted as a tree, which is how passes walk it: an alias used twice counts twice.
MAX_EXPR_SIZE = 20_000
# A local that uses the last one twice doubles when it is written out. Past this size it is taken for data.
MAX_LOCAL_SIZE = 2000

# The Python that the parser interprets.
MAX_INTEGER_BITS = 1024
MAX_ITEMS = 10_000  # in a string, list, tuple or dict, nested ones included
MAX_CALL_DEPTH = 32
# Helpers and macros may expand a script by this many steps beyond what its length accounts for.
MAX_EXPANSION = 200_000
