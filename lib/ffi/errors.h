// A failed check becomes the error of the FFI call.
#pragma once

#include <sstream>
#include <stdexcept>
#include <string>

#include "xla/ffi/api/ffi.h"

namespace jax_rope {

namespace ffi = xla::ffi;

template <class... Words>
void require(bool condition, const Words&... words) {
  if (condition) return;
  std::ostringstream message;
  (message << ... << words);
  throw std::invalid_argument(message.str());
}

// No exception may cross into XLA.
template <class Body>
ffi::Error catch_errors(const Body& body) {
  try {
    body();
    return ffi::Error::Success();
  } catch (const std::invalid_argument& error) {
    return ffi::Error::InvalidArgument(std::string("jax_rope: ") + error.what());
  } catch (const std::exception& error) {
    return ffi::Error::Internal(std::string("jax_rope: ") + error.what());
  }
}

}  // namespace jax_rope
