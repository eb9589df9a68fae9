// Reads an FFI call's attributes by name, and remembers which were read, so that the others can be refused.
#pragma once

#include <algorithm>
#include <string_view>
#include <vector>

#include "plan/require.h"
#include "xla/ffi/api/ffi.h"

namespace jax_rope {

namespace ffi = xla::ffi;

using Integers = ffi::Span<const int64_t>;

class Attributes {
 public:
  explicit Attributes(ffi::Dictionary values) : values_(values) { known_.reserve(values.size()); }

  template <class T>
  T required(std::string_view name) {
    const auto value = values_.get<T>(name);
    require(value.has_value(), "the attribute '", name, "' is missing or has the wrong type");
    known_.emplace_back(name);
    return *value;
  }

  template <class T>
  T optional(std::string_view name, T fallback = {}) {
    return values_.contains(name) ? required<T>(name) : fallback;
  }

  // Calls `read` on the dictionary of this name, and refuses whatever it leaves unread. Returns whether there is one.
  template <class Read>
  bool section(std::string_view name, const Read& read) {
    if (!values_.contains(name)) return false;
    Attributes inner(required<ffi::Dictionary>(name));
    read(inner);
    inner.refuse_unknown();
    return true;
  }

  // An option that was dropped in silence would give a wrong result.
  void refuse_unknown() const {
    for (const std::string_view name : values_) {
      require(std::find(known_.begin(), known_.end(), name) != known_.end(), "this build does not know the attribute '",
              name, "'. If a newer release wrote the program, upgrade jax_rope");
    }
  }

 private:
  ffi::Dictionary values_;
  std::vector<std::string> known_;
};

}  // namespace jax_rope
