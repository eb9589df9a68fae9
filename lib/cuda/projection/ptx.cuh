// Wrappers for Hopper's mbarrier, TMA and `setmaxnreg` instructions. Addresses of 32 bits are in shared memory.
#pragma once

#include <cuda.h>

#include <cstdint>

namespace jax_rope::projection {

__device__ __forceinline__ uint32_t shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// A barrier in shared memory. Its phase ends once all arrivals, and all bytes that were announced, are in.
struct Mbarrier {
  uint64_t state;

  __device__ __forceinline__ void init(uint32_t arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals) : "memory");
  }

  __device__ __forceinline__ void arrive_expecting(uint32_t bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(bytes)
                 : "memory");
  }

  // Arrives at this barrier's counterpart in the given block of the cluster.
  __device__ __forceinline__ void arrive_in(uint32_t rank) {
    uint32_t remote;
    asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(remote) : "r"(shared_address(this)), "r"(rank));
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(remote) : "memory");
  }

  __device__ __forceinline__ void wait(uint32_t parity) {
    uint32_t ended;
    do {
      asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                   : "=r"(ended)
                   : "r"(shared_address(this)), "r"(parity)
                   : "memory");
    } while (!ended);
  }
};

__device__ __forceinline__ void fence_mbarrier_init() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

// It orders no memory accesses but those that `fence_mbarrier_init` has fenced.
__device__ __forceinline__ void sync_cluster() {
  asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}

template <int kThreads>
__device__ __forceinline__ void sync_named_barrier(uint32_t name) {
  asm volatile("bar.sync %0, %1;" ::"r"(name), "n"(kThreads) : "memory");
}

template <int kThreads>
__device__ __forceinline__ void arrive_at_named_barrier(uint32_t name) {
  asm volatile("bar.arrive %0, %1;" ::"r"(name), "n"(kThreads) : "memory");
}

// True in one lane of the warp.
__device__ __forceinline__ bool elect_one() {
  uint32_t elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xFFFFFFFF; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
  return elected;
}

// Unlike `?:`, this never becomes a branch, which would keep the work for different values from overlapping.
__device__ __forceinline__ float select(bool condition, float if_true, float if_false) {
  float chosen;
  asm("{ .reg .pred p; setp.ne.b32 p, %1, 0; selp.f32 %0, %2, %3, p; }"
      : "=f"(chosen)
      : "r"(int{condition}), "f"(if_true), "f"(if_false));
  return chosen;
}

template <int kRegisters>
__device__ __forceinline__ void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
__device__ __forceinline__ void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// Starts copying a box of a matrix. What lies outside the matrix arrives as zeros.
__device__ __forceinline__ void tma_load(void* target, const CUtensorMap& matrix, int row, int column, Mbarrier& done) {
  asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], [%4];"
               :
               : "r"(shared_address(target)), "l"(&matrix), "r"(column), "r"(row), "r"(shared_address(&done))
               : "memory");
}

// The same, to this address and barrier in both blocks of the cluster.
__device__ __forceinline__ void tma_load_multicast(void* target, const CUtensorMap& matrix, int row, int column,
                                                   Mbarrier& done) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
      " [%0], [%1, {%2, %3}], [%4], %5;"
      :
      : "r"(shared_address(target)), "l"(&matrix), "r"(column), "r"(row), "r"(shared_address(&done)), "h"(uint16_t{3})
      : "memory");
}

// Starts copying a box to a matrix. What would lie outside the matrix is dropped.
__device__ __forceinline__ void tma_store(const CUtensorMap& matrix, int row, int column, const void* source) {
  asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3];"
               :
               : "l"(&matrix), "r"(column), "r"(row), "r"(shared_address(source))
               : "memory");
}

__device__ __forceinline__ void tma_commit_stores() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// Waits until this thread's committed stores have read their boxes.
__device__ __forceinline__ void tma_wait_for_store_reads() {
  asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
}

// Lets a later `tma_store` see what this thread has written to shared memory.
__device__ __forceinline__ void fence_proxy_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Stores four 8 by 8 matrices of 16-bit values. Lane 8 * m + r gives the address of row r of matrix m.
__device__ __forceinline__ void stmatrix(void* row, const uint32_t (&pairs)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
               :
               : "r"(shared_address(row)), "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3])
               : "memory");
}

}  // namespace jax_rope::projection
