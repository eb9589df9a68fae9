// What both extension modules offer to `jax_rope/_native/`.
#pragma once

#include <nanobind/nanobind.h>

#include "ffi/targets.h"

namespace jax_rope {

inline nanobind::capsule capsule_of(XLA_FFI_Handler* handler) {
  return nanobind::capsule(reinterpret_cast<void*>(handler));
}

// Keyed by name and version.
inline nanobind::dict handlers_of(const std::vector<Target>& targets) {
  nanobind::dict handlers;
  for (const auto& [name, version, handler] : targets)
    handlers[nanobind::make_tuple(name, version)] = capsule_of(handler);
  return handlers;
}

inline void export_handlers(nanobind::module_& module, const std::vector<Target>& targets) {
  module.attr("ffi_version") = nanobind::make_tuple(XLA_FFI_API_MAJOR, XLA_FFI_API_MINOR);
  module.attr("handlers") = handlers_of(targets);
}

}  // namespace jax_rope
