// Chooses a CUDA kernel for some jobs, and the shape of its tiles. It is plain C++, so it can be tested with no GPU.
#pragma once

#include <vector>

#include "plan/rotate/launch.h"

namespace jax_rope::cuda {

// Puts together jobs that can share a launch, and drops those that have nothing to do.
std::vector<std::vector<Job>> group_into_launches(const std::vector<Job>& jobs);

// Takes one such group. It fills in `launch` unless the answer is the general kernel.
KernelShape plan_launch(const std::vector<Job>& jobs, const Gpu& gpu, Launch& launch);

}  // namespace jax_rope::cuda
