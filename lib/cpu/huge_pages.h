// Asks Linux to back a call's results with huge pages. A large result is often fresh from the system, and faulting it
// in 4 KiB at a time takes several times as long as rotating it. This is only advice, so a refusal changes nothing.
#pragma once

#ifdef __linux__
#include <sys/mman.h>
#endif

#include "ffi/call.h"

namespace jax_rope::cpu {

inline void ask_for_huge_pages([[maybe_unused]] const Call& call) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kPage = 2 << 20;
  for (size_t i = 0; i < call.results.size(); ++i) {
    const ffi::AnyBuffer result = **call.results.get<ffi::AnyBuffer>(i);
    bool aliased = false;  // If so, its pages are mapped already, and it may be a whole cache.
    for (size_t j = 0; j < call.args.size(); ++j) {
      const auto operand = call.args.get<ffi::AnyBuffer>(j);
      aliased |= operand.has_value() && operand->untyped_data() == result.untyped_data();
    }
    const uintptr_t start = reinterpret_cast<uintptr_t>(result.untyped_data());
    const uintptr_t first = (start + kPage - 1) & -kPage, end = (start + result.size_bytes()) & -kPage;
    if (!aliased && first < end) madvise(reinterpret_cast<void*>(first), end - first, MADV_HUGEPAGE);
  }
#endif
}

}  // namespace jax_rope::cpu
