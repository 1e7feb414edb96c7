// Moving data. Each paragraph is pasted into the programs that use it.

template <int BYTES> struct lr_word { using type = unsigned short; };
template <> struct lr_word<4> { using type = unsigned; };
template <> struct lr_word<8> { using type = uint2; };
template <> struct lr_word<16> { using type = uint4; };

// Copies COUNT elements in accesses of WIDTH bytes.
template <int COUNT, int WIDTH, class T> __device__ __forceinline__ void lr_copy(T* to, const T* from) {
  using Word = typename lr_word<WIDTH>::type;
  lr_check_aligned(to, WIDTH), lr_check_aligned(from, WIDTH);
#pragma unroll
  for (int i = 0; i < COUNT * int(sizeof(T)) / WIDTH; ++i) ((Word*)to)[i] = ((const Word*)from)[i];
}

// Narrow elements, kept in whole registers until they are used: unpacking would wait for their load.
template <class T, int COUNT> struct alignas(16) lr_packed {
  unsigned words[(COUNT * sizeof(T) + 3) / 4];
  __device__ __forceinline__ T* at(int i) { return (T*)words + i; }
  __device__ __forceinline__ T operator[](int i) const {
    return lr_reinterpret<T>(words[i * sizeof(T) / 4] >> (i * sizeof(T) % 4 * 8));
  }
};

// float(vector[i]) for bfloat16. The upper half of a word needs only a mask, where the compiler shifts it twice.
template <class Packed> __device__ __forceinline__ float lr_widen(const Packed& vector, int i) {
  return i % 2 ? __uint_as_float(lr_and_or(vector.words[i / 2], 0xffff0000u, 0)) : float(vector[i]);
}

// Copies those of the COUNT elements from array[start] on that exist, one by one.
template <int COUNT, int WIDTH, class T>
__device__ __forceinline__ void lr_copy_edge(T* to, const T* array, long long start, long long size) {
  const int first = min(max(-start, 0LL), 1LL * COUNT), end = min(max(size - start, 0LL), 1LL * COUNT);
  alignas(16) T found[COUNT] = {};
#pragma unroll
  for (int i = 0; i < COUNT; ++i)
    if (first <= i && i < end) found[i] = array[start + i];
  lr_copy<COUNT, WIDTH>(to, found);
}

// Copies the aligned run of COUNT elements from array[start] on, which may hang over an end of the array.
template <int COUNT, int WIDTH, class T>
__device__ __forceinline__ void lr_copy_within(T* to, const T* array, long long start, long long size) {
  if (start >= 0 && start + COUNT <= size) lr_copy<COUNT, WIDTH>(to, array + start);
  else lr_copy_edge<COUNT, WIDTH>(to, array, start, size);
}

// Copies 16 bytes that lie `shift` elements past an aligned address, by cutting them out of the two vectors there.
template <int COUNT, class T> __device__ __forceinline__ void lr_copy_shifted_by(T* to, const T* from, int shift) {
  const unsigned skip = shift * sizeof(T);
  alignas(16) unsigned w[8];
  lr_copy<2 * COUNT, 16>((T*)w, (const T*)((const char*)from - skip));
#pragma unroll
  for (int i = 0; i < 6; ++i) w[i] = skip & 8 ? w[i + 2] : w[i];
#pragma unroll
  for (int i = 0; i < 5; ++i) w[i] = skip & 4 ? w[i + 1] : w[i];
#pragma unroll
  for (int i = 0; i < 4; ++i) w[i] = __funnelshift_r(w[i], w[i + 1], skip * 8);
  lr_copy<COUNT, 16>(to, (const T*)w);
}

// The same from any address.
template <int COUNT, class T> __device__ __forceinline__ void lr_copy_shifted(T* to, const T* from) {
  lr_copy_shifted_by<COUNT>(to, from, (unsigned long long)from % 16 / sizeof(T));
}

// The same for the run from array[start] on, which may be near an end of the array, or hang over it.
template <int COUNT, int WIDTH, class T>
__device__ __forceinline__ void lr_copy_shifted_within(T* to, const T* array, long long start, long long size) {
  if (start >= 0 && start + 2 * COUNT <= size) lr_copy_shifted<COUNT>(to, array + start);
  else lr_copy_edge<COUNT, WIDTH>(to, array, start, size);
}

// Stores to the shared memory of another block of the cluster.
template <class T> __device__ __forceinline__ void lr_push(T* shared, int rank, T value) {
  *lr_peer(shared, rank) = value;
}
