#pragma once

#include "cuda/projection/problem.h"
#include "ffi/buffers.h"

namespace jax_rope {

projection::Problem read_project_call(Call& call);

}  // namespace jax_rope
