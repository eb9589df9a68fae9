// Wrappers for Hopper's mbarrier, TMA and `setmaxnreg` instructions. Addresses of 32 bits are in shared memory.
#pragma once

#include <cuda.h>

#include <cstdint>

namespace jax_rope::projection {

__device__ __forceinline__ uint32_t shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

constexpr int kLineBytes = 128;

// The address of a variable's counterpart in the given block of the cluster.
__device__ __forceinline__ uint32_t address_in(uint32_t rank, const void* pointer) {
  uint32_t remote;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(remote) : "r"(shared_address(pointer)), "r"(rank));
  return remote;
}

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

  __device__ __forceinline__ void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }

  // These two arrive at this barrier's counterpart in the given block of the cluster.
  __device__ __forceinline__ void arrive_in(uint32_t rank) {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(address_in(rank, this)) : "memory");
  }

  __device__ __forceinline__ void arrive_expecting_in(uint32_t rank, uint32_t bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cluster.b64 _, [%0], %1;" ::"r"(address_in(rank, this)), "r"(bytes)
                 : "memory");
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

// The two halves of the cluster's barrier. It orders no memory accesses but those that `fence_mbarrier_init` has
// fenced.
__device__ __forceinline__ void arrive_in_cluster() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }
__device__ __forceinline__ void wait_for_cluster() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

// Stores to a block of the cluster, and counts the bytes at a barrier there. Both addresses come from `address_in`.
__device__ __forceinline__ void store_async(uint32_t target, uint32_t value, uint32_t barrier) {
  asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %1, [%2];"
               :
               : "r"(target), "r"(value), "r"(barrier)
               : "memory");
}

__device__ __forceinline__ void store_async(uint32_t target, uint64_t value, uint32_t barrier) {
  asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.b64 [%0], %1, [%2];"
               :
               : "r"(target), "l"(value), "r"(barrier)
               : "memory");
}

__device__ __forceinline__ void store_async(uint32_t target, float4 values, uint32_t barrier) {
  asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, [%5];"
               :
               : "r"(target), "f"(values.x), "f"(values.y), "f"(values.z), "f"(values.w), "r"(barrier)
               : "memory");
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

// Unlike `__shfl_xor_sync`, this is merged with an identical one.
__device__ __forceinline__ uint32_t mergeable_shuffle_xor(uint32_t value, int distance) {
  asm("shfl.sync.bfly.b32 %0, %0, %1, 31, -1;" : "+r"(value) : "r"(distance));
  return value;
}

// Has a value computed by this point. The compiler would put that off until its use, which may be after a wait.
__device__ __forceinline__ void pin(float& value) { asm volatile("" : "+f"(value)); }
__device__ __forceinline__ void pin(uint32_t& value) { asm volatile("" : "+r"(value)); }

template <int kRegisters>
__device__ __forceinline__ void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
__device__ __forceinline__ void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

__device__ __forceinline__ void prefetch_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// clang-format off
#define JAX_ROPE_TMA_LOAD(rank, coordinates, ...)                                                             \
  if constexpr (kMulticast) {                                                                                 \
    asm volatile("cp.async.bulk.tensor." rank ".shared::cluster.global.mbarrier::complete_tx::bytes"          \
                 ".multicast::cluster [%0], [%1, {" coordinates "}], [%2], 3;"                                \
                 :: "r"(shared_address(target)), "l"(&array), "r"(shared_address(&done)), __VA_ARGS__ : "memory"); \
  } else {                                                                                                    \
    asm volatile("cp.async.bulk.tensor." rank ".shared::cluster.global.mbarrier::complete_tx::bytes"          \
                 " [%0], [%1, {" coordinates "}], [%2];"                                                      \
                 :: "r"(shared_address(target)), "l"(&array), "r"(shared_address(&done)), __VA_ARGS__ : "memory"); \
  }
// clang-format on

// Starts copying a box of an array, whose coordinates go from the innermost out. What lies outside the array arrives as
// zeros. With `kMulticast`, it goes to this address and barrier in the first two blocks of the cluster.
template <bool kMulticast>
__device__ __forceinline__ void tma_load(void* target, const CUtensorMap& array, Mbarrier& done, int i, int j) {
  JAX_ROPE_TMA_LOAD("2d", "%3, %4", "r"(i), "r"(j))
}

template <bool kMulticast>
__device__ __forceinline__ void tma_load(void* target, const CUtensorMap& array, Mbarrier& done, int i, int j,
                                         int k){JAX_ROPE_TMA_LOAD("3d", "%3, %4, %5", "r"(i), "r"(j), "r"(k))}

// The same for a run of bytes. Its ends must be aligned to 16.
__device__ __forceinline__ void bulk_load(void* target, const void* source, uint32_t bytes, Mbarrier& done) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
               :
               : "r"(shared_address(target)), "l"(source), "r"(bytes), "r"(shared_address(&done))
               : "memory");
}

// Starts copying a box to an array. What would lie outside the array is dropped.
__device__ __forceinline__ void tma_store(const CUtensorMap& array, const void* source, int i, int j) {
  asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%2, %3}], [%1];"
               :
               : "l"(&array), "r"(shared_address(source)), "r"(i), "r"(j)
               : "memory");
}

__device__ __forceinline__ void tma_store(const CUtensorMap& array, const void* source, int i, int j, int k, int l) {
  asm volatile("cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%0, {%2, %3, %4, %5}], [%1];"
               :
               : "l"(&array), "r"(shared_address(source)), "r"(i), "r"(j), "r"(k), "r"(l)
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
