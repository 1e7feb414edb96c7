// Memory that shows a stray access: poisoned bands lie around it, and inaccessible pages around those.
#pragma once
#include <sys/mman.h>
#include <unistd.h>

#include <cstring>

#include "lr_hooks.h"

#ifdef LR_SANITIZE
#include <sanitizer/asan_interface.h>
#else
#define ASAN_POISON_MEMORY_REGION(start, bytes)
#define ASAN_UNPOISON_MEMORY_REGION(start, bytes)
#endif

inline bool is_poison(const unsigned char* start, long bytes) {
  return bytes == 0 || (*start == lr_cpu_poison && memcmp(start, start + 1, bytes - 1) == 0);
}

class Allocation {
 public:
  char name[96];
  unsigned char* data;
  const long bytes;

  // The address is `offset` past a multiple of `align`. The end lies as near the inaccessible pages as that
  // allows, so that reading past it faults too.
  Allocation(const char* what, long bytes, long align, long offset) : bytes(bytes), older(newest) {
    strncpy(name, what, sizeof name - 1)[sizeof name - 1] = 0;
    long page = sysconf(_SC_PAGESIZE);
    open_bytes = (bytes + align + page) / page * page;
    void* start = mmap(nullptr, open_bytes + 2 * GUARD_BYTES, PROT_NONE, MAP_PRIVATE | MAP_ANON, -1, 0);
    open = (unsigned char*)start + GUARD_BYTES;
    if (start == MAP_FAILED || mprotect(open, open_bytes, PROT_READ | PROT_WRITE))
      lr_cpu_fail("out of memory: %s needs %ld bytes", name, bytes);
    memset(open, lr_cpu_poison, open_bytes);
    data = open + (open_bytes - bytes - offset) / align * align + offset;
    ASAN_POISON_MEMORY_REGION(open, open_bytes);
    ASAN_UNPOISON_MEMORY_REGION(data, bytes);
    newest = this;
  }

  // Frees every allocation made since `kept`.
  static void release(Allocation* kept) {
    while (newest != kept) {
      Allocation* last = newest;
      newest = last->older;
      ASAN_UNPOISON_MEMORY_REGION(last->open, last->open_bytes);
      munmap(last->open - GUARD_BYTES, last->open_bytes + 2 * GUARD_BYTES);
      delete last;
    }
  }

  void make_read_only() { mprotect(open, open_bytes, PROT_READ); }

  static void check_bands() {
#ifndef LR_SANITIZE  // which has caught any such write already, and forbids reading the bands
    for (Allocation* a = newest; a; a = a->older) {
      if (!is_poison(a->open, a->data - a->open))
        lr_cpu_fail("out of bounds: a write before the start of %s", a->name);
      if (!is_poison(a->data + a->bytes, a->open + a->open_bytes - a->data - a->bytes))
        lr_cpu_fail("out of bounds: a write past the end of %s, which has %ld bytes", a->name, a->bytes);
    }
#endif
  }

  [[noreturn]] static void report_fault(const unsigned char* address) {
    for (Allocation* a = newest; a; a = a->older) {
      long offset = address - a->data;
      if (0 <= offset && offset < a->bytes) lr_cpu_fail("a write to %s, which is only an input", a->name);
      if (a->open - GUARD_BYTES <= address && address < a->open + a->open_bytes + GUARD_BYTES)
        lr_cpu_fail("out of bounds: an access at byte %ld of %s, which has %ld bytes", offset, a->name,
                    a->bytes);
    }
    lr_cpu_fail("an access that is misaligned or far out of bounds (address %p)", (const void*)address);
  }

  static inline Allocation* newest = nullptr;

 private:
  static constexpr long GUARD_BYTES = 1 << 24;
  Allocation* older;
  unsigned char* open;
  long open_bytes;
};
