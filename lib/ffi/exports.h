// What both extension modules offer to `jax_rope/_native.py`.
#pragma once

#include <nanobind/nanobind.h>

#include "ffi/handlers.h"

namespace jax_rope {

inline nanobind::capsule capsule_of(XLA_FFI_Handler* handler) {
  return nanobind::capsule(reinterpret_cast<void*>(handler));
}

// `handlers` is keyed by target and version.
inline void export_handlers(nanobind::module_& module) {
  module.attr("ffi_version") = nanobind::make_tuple(XLA_FFI_API_MAJOR, XLA_FFI_API_MINOR);
  nanobind::dict handlers;
  handlers[nanobind::make_tuple("rotate", 1)] = capsule_of(JaxRopeRotateV1);
  handlers[nanobind::make_tuple("rotate", 2)] = capsule_of(JaxRopeRotateV2);
  handlers[nanobind::make_tuple("packed_positions", 1)] = capsule_of(JaxRopePackedPositions);
  handlers[nanobind::make_tuple("grid_positions", 1)] = capsule_of(JaxRopeGridPositions);
  module.attr("handlers") = handlers;
}

}  // namespace jax_rope
