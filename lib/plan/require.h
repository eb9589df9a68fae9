// The input check of the readers and the planners.
#pragma once

#include <sstream>
#include <stdexcept>

namespace jax_rope {

// A failed check becomes the error of the FFI call, with these words as its message.
template <class... Words>
void require(bool condition, const Words&... words) {
  if (condition) return;
  std::ostringstream message;
  (message << ... << words);
  throw std::invalid_argument(message.str());
}

}  // namespace jax_rope
