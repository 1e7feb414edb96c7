// A block's shared memory, and the other blocks of its cluster.
#pragma once

inline unsigned char* lr_shared_memory() { return lr_cpu_here.shared; }

inline int lr_cluster_rank() { return lr_cpu_here.rank; }
inline void lr_cluster_arrive() { lr_cpu_cluster_arrive(); }
inline void lr_cluster_wait() { lr_cpu_cluster_wait(); }

inline void lr_cluster_sync() {
  lr_cluster_arrive();
  lr_cluster_wait();
}

template <class T>
T* lr_peer(T* shared, int rank) {
  return (T*)(lr_cpu_shared_of(rank) + lr_cpu_shared_offset(shared, 0, "the address given to lr_peer"));
}
