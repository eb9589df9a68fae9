#pragma once

#include <string>

#include "plan/require.h"
#include "xla/ffi/api/ffi.h"

namespace jax_rope {

namespace ffi = xla::ffi;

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
