// Checked access to the buffers and attributes of an FFI call. A failed check becomes the call's error.
#pragma once

#include <algorithm>
#include <initializer_list>
#include <sstream>
#include <stdexcept>
#include <string>

#include "numbers.h"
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

using DTypes = std::initializer_list<DType>;

class Buffer {
 public:
  using Shape = ffi::Span<const int64_t>;

  Buffer(ffi::AnyBuffer buffer, const char* name, DTypes allowed)
      : name(name), data(static_cast<char*>(buffer.untyped_data())), shape_(buffer.dimensions()) {
    const auto is_it = [&](DType candidate) { return xla_type(candidate) == buffer.element_type(); };
    const DType* found = std::find_if(allowed.begin(), allowed.end(), is_it);
    require(found != allowed.end(), *this, " has the unsupported element type ", buffer.element_type());
    dtype = *found;
  }

  void reshape(Shape shape) {
    int64_t count = 1, own = 1;
    for (int64_t size : shape_) own *= size;
    for (int64_t size : shape)
      require(size > 0 && !__builtin_mul_overflow(count, size, &count), "'shapes' has a bad size");
    require(count == own, *this, " does not hold the ", count, " elements that 'shapes' gives it");
    shape_ = shape;
  }

  int rank() const { return static_cast<int>(shape_.size()); }

  // A negative axis counts from the end. The rank must have been checked.
  int64_t size(int axis) const { return shape_[axis < 0 ? axis + rank() : axis]; }

  int64_t stride(int axis) const {
    int64_t bytes = size_of(dtype);
    for (int d = (axis < 0 ? axis + rank() : axis) + 1; d < rank(); ++d) bytes *= shape_[d];
    return bytes;
  }

  bool empty() const { return std::find(shape_.begin(), shape_.end(), 0) != shape_.end(); }

  friend std::ostream& operator<<(std::ostream& out, const Buffer& buffer) {
    out << buffer.name << " [";
    for (int d = 0; d < buffer.rank(); ++d) out << (d ? ", " : "") << buffer.size(d);
    return out << "]";
  }

  const char* name;
  char* data;
  DType dtype;

 private:
  static ffi::DataType xla_type(DType dtype) {
    if (dtype == DType::kF8) return ffi::DataType::F8E4M3FN;
    if (dtype == DType::kBF16) return ffi::DataType::BF16;
    if (dtype == DType::kF16) return ffi::DataType::F16;
    if (dtype == DType::kF32) return ffi::DataType::F32;
    if (dtype == DType::kF64) return ffi::DataType::F64;
    if (dtype == DType::kS32) return ffi::DataType::S32;
    return dtype == DType::kU32 ? ffi::DataType::U32 : ffi::DataType::S64;
  }

  Shape shape_;
};

// The optional attribute `shapes` gives every operand and then every result another shape, all of one rank.
struct Call {
  ffi::RemainingArgs args;
  ffi::RemainingRets results;
  ffi::Dictionary attributes;
  Buffer::Shape shapes = attributes.contains("shapes") ? attribute<Buffer::Shape>("shapes") : Buffer::Shape();

  Buffer shaped(Buffer buffer, size_t number) const {
    const size_t count = args.size() + results.size(), rank = shapes.size() / count;
    require(shapes.size() % count == 0, "'shapes' needs equally many sizes for each buffer");
    if (rank) buffer.reshape({shapes.begin() + number * rank, rank});
    return buffer;
  }

  Buffer arg(int64_t index, const char* name, DTypes allowed) const {
    require(static_cast<size_t>(index) < args.size(), name, " is operand ", index, " of only ", args.size());
    const auto buffer = args.get<ffi::AnyBuffer>(index);
    require(buffer.has_value(), name, " is not a buffer");
    return shaped(Buffer(*buffer, name, allowed), index);
  }

  Buffer result(int64_t index, const char* name, DTypes allowed) const {
    require(static_cast<size_t>(index) < results.size(), name, " is result ", index, " of only ", results.size());
    auto buffer = results.get<ffi::AnyBuffer>(index);
    require(buffer.has_value(), name, " is not a buffer");
    return shaped(Buffer(**buffer, name, allowed), args.size() + index);
  }

  template <class T>
  T attribute(const char* name) const {
    const auto value = attributes.get<T>(name);
    require(value.has_value(), "the attribute '", name, "' is missing or has the wrong type");
    return *value;
  }
};

}  // namespace jax_rope
