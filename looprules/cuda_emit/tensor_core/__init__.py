"""The passes that lower tensorized, pipelined and swizzled loops."""
