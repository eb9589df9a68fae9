// The parameters of the fused projection's two kernels, a plan and the TMA descriptors of its matrices, and their
// launchers.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include "plan/project/plan.h"

namespace jax_rope::projection {

struct Inputs {
  CUtensorMap x, weights[kMaxProjections];
};

// How many launches can have a tile counter of their own.
constexpr int32_t kCounters = 1 << 16, kNoCounter = -1;

struct PersistentLaunch {
  Inputs inputs;
  CUtensorMap results[kMaxProjections], saved[kMaxProjections];
  PersistentPlan plan;
  int32_t counter;  // Without one, the tiles are shared out in advance.
};

struct SplitKLaunch {
  Inputs inputs;
  SplitKPlan plan;
};

template <DType kDType>
cudaError_t enqueue(const PersistentLaunch& launch, cudaStream_t stream);

template <DType kDType>
cudaError_t enqueue(const SplitKLaunch& launch, cudaStream_t stream);

}  // namespace jax_rope::projection
