"""The IR, TVMScript in and out, and the reference evaluator."""
