// cp.async. The destination holds poison until the copy is waited for, so that a missing wait shows.
#pragma once

inline char lr_cpu_copies;

template <int BYTES>
void lr_copy_async_or_zero(void* shared, const void* global, bool valid) {
  static_assert(BYTES == 4 || BYTES == 8 || BYTES == 16);
  lr_cpu_shared_offset(shared, BYTES, "an asynchronous copy");
  lr_check_aligned(shared, BYTES);
  if (valid) lr_check_aligned(global, BYTES);
  memset(shared, lr_cpu_poison, BYTES);
  lr_cpu_defer(&lr_cpu_copies, [=] { valid ? memcpy(shared, global, BYTES) : memset(shared, 0, BYTES); });
}

template <int BYTES>
void lr_copy_async(void* shared, const void* global) {
  lr_copy_async_or_zero<BYTES>(shared, global, true);
}

inline void lr_commit_copies() { lr_cpu_commit(&lr_cpu_copies); }

template <int PENDING_GROUPS>
void lr_wait_copies() {
  lr_cpu_complete(&lr_cpu_copies, PENDING_GROUPS);
}
