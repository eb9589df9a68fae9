#pragma once

#include "ffi/buffers.h"
#include "plan/projection_problem.h"

namespace jax_rope {

projection::Problem read_project_call(Call& call);

}  // namespace jax_rope
