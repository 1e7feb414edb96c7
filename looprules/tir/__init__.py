"""The IR, TVMScript in and out, and the reference evaluator. In reading order:

- The IR: `nodes`, with its `dtypes`, `functions`, `attrs` and the keys in `annotations`.
- Making and walking it: `build`, `operators`, `visit` and `nests`.
- Asking about it: `signature`, `strides` and `distinct`.
- Its text: `printer/` and `parser/`, which agree on `literals`, within `limits`.
- Its meaning: `semantics` of each operation, the `host`'s values and the `arguments` of a call, and `evaluator/`.
"""
