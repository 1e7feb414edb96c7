// Where the tensor cores and the copy engine find a byte of a swizzled tile.
#pragma once

// Bits 7 and up of an offset in shared memory flip its bits 4 and up, within `width` bytes.
inline long lr_cpu_swizzle(long offset, int width) {
  return width ? offset ^ (offset >> 7 & (width / 16 - 1)) << 4 : offset;
}
