// What both extension modules offer to `jax_rope/_core/native.py`.
#pragma once

#include <nanobind/nanobind.h>

#include "handlers.h"

namespace jax_rope {

inline void export_handlers(nanobind::module_& module) {
  module.attr("ffi_version") = nanobind::make_tuple(XLA_FFI_API_MAJOR, XLA_FFI_API_MINOR);
  module.def("handlers", [] {
    nanobind::dict handlers;
    handlers["rotate"] = nanobind::capsule(reinterpret_cast<void*>(JaxRopeRotate));
    handlers["packed_positions"] = nanobind::capsule(reinterpret_cast<void*>(JaxRopePackedPositions));
    handlers["grid_positions"] = nanobind::capsule(reinterpret_cast<void*>(JaxRopeGridPositions));
    return handlers;
  });
}

}  // namespace jax_rope
