// One thread's `cp.async` pipeline. The data lands in shared memory, so it takes no registers until it is needed.
#pragma once

#include "cuda/tile.cuh"

namespace jax_rope::cuda {

// Each stage holds two fragments of one token: number 0 is the cotangent's, and 1 the norm input's.
template <class Vec, int kStages>
class CopyPipeline {
  static constexpr uint32_t kWarpBytes = kWarpSize * Vec::kBytes, kStageBytes = kStageVectors * kWarpBytes;

 public:
  __device__ __forceinline__ explicit CopyPipeline(const Launch& launch)
      : first_(in_register(__cvta_generic_to_shared(shared_memory) + launch.pipeline_start +
                           threadIdx.x / kWarpSize * kStages * kStageBytes + threadIdx.x % kWarpSize * Vec::kBytes)) {}

  // A head that does not exist is not read, and lands as zeros.
  __device__ __forceinline__ void start_copy(int number, const char* data, uint32_t head, const Lane& lane,
                                             bool exists) const {
    copy(address(2 * number), data, head + lane.a, exists);
    copy(address(2 * number + 1), data, head + lane.b, exists);
  }

  // Moves on to the oldest stage, which is read and then refilled.
  __device__ __forceinline__ void commit_stage() {
    asm volatile("cp.async.commit_group;" : : : "memory");
    stage_ = (stage_ + kStageBytes) % (kStages * kStageBytes);
  }

  __device__ __forceinline__ void wait_for_oldest() const {
    asm volatile("cp.async.wait_group %0;" : : "n"(kStages - 1) : "memory");
  }

  __device__ __forceinline__ void wait_for_all() const { asm volatile("cp.async.wait_all;" : : : "memory"); }

  __device__ __forceinline__ Fragment<Vec> read(int number) const {
    Fragment<Vec> fragment;
    fragment.a.load(static_cast<const char*>(__cvta_shared_to_generic(address(2 * number))));
    fragment.b.load(static_cast<const char*>(__cvta_shared_to_generic(address(2 * number + 1))));
    return fragment;
  }

 private:
  __device__ __forceinline__ static void copy(uint32_t to, const char* data, uint32_t index, bool exists) {
    const auto* from = reinterpret_cast<const typename Vec::Bits*>(data) + index;
    const uint32_t bytes = exists ? Vec::kBytes : 0;
    if constexpr (Vec::kBytes == 16) {
      asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" : : "r"(to), "l"(from), "r"(bytes) : "memory");
    } else {
      asm volatile("cp.async.ca.shared.global [%0], [%1], %3, %2;"
                   :
                   : "r"(to), "l"(from), "r"(bytes), "n"(Vec::kBytes)
                   : "memory");
    }
  }

  __device__ __forceinline__ uint32_t address(int vector) const { return first_ + stage_ + vector * kWarpBytes; }

  const uint32_t first_;
  uint32_t stage_ = 0;
};

}  // namespace jax_rope::cuda
