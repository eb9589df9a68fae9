// Checked access to the buffers of an FFI call. A failed check throws, and `catch_errors` hands it to XLA.
#pragma once

#include <algorithm>
#include <initializer_list>
#include <vector>

#include "ffi/attributes.h"
#include "math/numbers.h"

namespace jax_rope {

using DTypes = std::initializer_list<DType>;

inline const DTypes kFloat32 = {DType::kF32};
inline const DTypes kF32OrF64 = {DType::kF32, DType::kF64};
inline const DTypes kFloats = {DType::kF32, DType::kBF16, DType::kF16, DType::kF64};
inline const DTypes kResultDTypes = {DType::kF32, DType::kBF16, DType::kF16, DType::kF64, DType::kF8, DType::kS8};
inline const DTypes kIntegers = {DType::kS32, DType::kU32, DType::kS64};
inline const DTypes kNumbers = {DType::kS32, DType::kU32, DType::kS64, DType::kF32, DType::kF64};

// How to view a buffer. Python passes it in the user's shape, since XLA may copy one that is reshaped beside a call.
struct BufferLayout {
  Integers shape;  // If empty, the buffer's own.
  Integers order;  // The dimensions as they lie in memory, outermost first. If empty, they lie in order.
};

// Only a matmul's weight may have its channels apart in memory.
enum class Order { kChannelsLast, kAny };

class Buffer {
 public:
  Buffer(ffi::AnyBuffer buffer, const char* name, DTypes allowed)
      : name(name), data(static_cast<char*>(buffer.untyped_data())), layout_{buffer.dimensions(), {}} {
    const auto is_it = [&](DType candidate) { return xla_type(candidate) == buffer.element_type(); };
    const DType* found = std::find_if(allowed.begin(), allowed.end(), is_it);
    require(found != allowed.end(), *this, " has the unsupported element type ", buffer.element_type());
    dtype = *found;
  }

  // A placeholder is never read, so it need not hold the elements.
  void reinterpret(const BufferLayout& layout, bool is_placeholder, Order allowed) {
    if (layout.shape.size()) {
      int64_t count = 1;
      for (int64_t size : layout.shape) {
        require(size > 0 && !__builtin_mul_overflow(count, size, &count), "'shapes' has a bad size");
      }
      require(is_placeholder || count == elements(), *this, " does not hold the ", count,
              " elements that 'shapes' gives it");
      layout_.shape = layout.shape;
    }
    if (layout.order.size() == 0) return;
    const Integers order = layout_.order = layout.order;
    bool valid = order.size() == layout_.shape.size() && (allowed == Order::kAny || order.back() == rank() - 1);
    for (int d = 0; valid && d < rank(); ++d) valid = std::find(order.begin(), order.end(), d) != order.end();
    require(valid, "'orders' must list each dimension of ", *this, " once, and the last one last");
  }

  int rank() const { return static_cast<int>(layout_.shape.size()); }

  // A negative axis counts from the end. The rank must have been checked.
  int64_t size(int axis) const { return layout_.shape[axis < 0 ? axis + rank() : axis]; }

  // In bytes.
  int64_t stride(int axis) const {
    int64_t bytes = size_of(dtype);
    for (int place = rank() - 1;; --place) {
      const int64_t d = is_in_order() ? place : layout_.order[place];
      if (d == (axis < 0 ? axis + rank() : axis)) return bytes;
      bytes *= layout_.shape[d];
    }
  }

  int64_t elements() const {
    int64_t count = 1;
    for (int64_t size : layout_.shape) count *= size;
    return count;
  }

  bool empty() const { return elements() == 0; }
  bool is_in_order() const { return layout_.order.size() == 0; }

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
    if (dtype == DType::kS8) return ffi::DataType::S8;
    if (dtype == DType::kBF16) return ffi::DataType::BF16;
    if (dtype == DType::kF16) return ffi::DataType::F16;
    if (dtype == DType::kF32) return ffi::DataType::F32;
    if (dtype == DType::kF64) return ffi::DataType::F64;
    if (dtype == DType::kS32) return ffi::DataType::S32;
    return dtype == DType::kU32 ? ffi::DataType::U32 : ffi::DataType::S64;
  }

  BufferLayout layout_;
};

struct Call {
  Call(ffi::RemainingArgs args, ffi::RemainingRets results, ffi::Dictionary attributes)
      : args(args), results(results), attributes(attributes) {}

  ffi::RemainingArgs args;
  ffi::RemainingRets results;
  Attributes attributes;
  std::vector<BufferLayout> layouts;  // Empty, or one for each operand and then each result.
  // For `cpu/gpu_plans.cc`, whose buffers are tiny and never read.
  bool has_placeholders = false;

  size_t buffer_count() const { return args.size() + results.size(); }

  Buffer arg(int64_t index, const char* name, DTypes allowed, Order order = Order::kChannelsLast) const {
    require(static_cast<size_t>(index) < args.size(), name, " is operand ", index, " of only ", args.size());
    const auto buffer = args.get<ffi::AnyBuffer>(index);
    require(buffer.has_value(), name, " is not a buffer");
    return with_layout(Buffer(*buffer, name, allowed), index, order);
  }

  Buffer result(int64_t index, const char* name, DTypes allowed) const {
    require(static_cast<size_t>(index) < results.size(), name, " is result ", index, " of only ", results.size());
    auto buffer = results.get<ffi::AnyBuffer>(index);
    require(buffer.has_value(), name, " is not a buffer");
    return with_layout(Buffer(**buffer, name, allowed), args.size() + index, Order::kChannelsLast);
  }

 private:
  Buffer with_layout(Buffer buffer, size_t number, Order order) const {
    if (!layouts.empty()) buffer.reinterpret(layouts[number], has_placeholders, order);
    return buffer;
  }
};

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
