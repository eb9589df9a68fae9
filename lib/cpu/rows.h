// Scratch rows that each hold one head in `Real`, and the loads, stores and prefetches that fill and empty them.
#pragma once

#include <new>

#include "cpu/kernels.h"
#include "cpu/simd.h"

namespace jax_rope::cpu::JAX_ROPE_ISA {

constexpr int64_t kCacheLine = 64;

// Each row starts a cache line, as a vector that straddles two costs twice as much.
template <class T>
class Scratch {
 public:
  Scratch(int64_t count, int64_t width)
      : pitch_(ceil_div<int64_t>(width * sizeof(T), kCacheLine) * kCacheLine / sizeof(T)),
        first_(static_cast<T*>(operator new(count * pitch_ * sizeof(T), std::align_val_t{kCacheLine}))) {}
  Scratch(const Scratch&) = delete;
  ~Scratch() { operator delete(first_, std::align_val_t{kCacheLine}); }

  JAX_ROPE_INLINE T* operator[](int64_t row) const { return first_ + row * pitch_; }

 private:
  const int64_t pitch_;
  T* const first_;
};

template <class T>
void fill(T* row, int64_t count, T value) {
  for (int64_t i = 0; i < count; ++i) row[i] = value;
}

// Two vectors at a time, which some dtypes write faster.
template <class Real, class Read, class Write>
JAX_ROPE_INLINE void copy(const Read read, const Write write, int64_t first, int64_t count) {
  const int64_t end = first + count;
#pragma GCC unroll 2
  for (; first + 2 * kLanes<Real> <= end; first += 2 * kLanes<Real>) {
    const Channels a{first, kLanes<Real>}, b = a + kLanes<Real>;
    write_two(write, a, read(a), b, read(b));
  }
  if (__builtin_expect(first == end, 1)) return;
  for_each_vector<Real>(first, end - first, [&](Channels c) JAX_ROPE_LAMBDA { write(c, read(c)); });
}

// Calls `body` with the dtype as a constant, if it is one of these.
template <DType... kDTypes, class Body>
JAX_ROPE_INLINE void with_dtype(DType dtype, const Body& body) {
  ((dtype == kDTypes ? body(std::integral_constant<DType, kDTypes>{}) : void()), ...);
}

template <class Real>
__attribute__((noinline)) void load_row(char* from, DType dtype, Real* __restrict to, int64_t count) {
  with_dtype<DType::kBF16, DType::kF16, DType::kF32, DType::kF64>(dtype, [=](auto constant) {
    constexpr DType kDType = decltype(constant)::value;
    if constexpr (std::is_same_v<RealOf<kDType>, Real>) return copy<Real>(ArrayRef<kDType>{from}, as_row(to), 0, count);
    for (int64_t i = 0; i < count; ++i) to[i] = load<Real>(from, kDType, i);
  });
}

template <class Real>
__attribute__((noinline)) void store_row(Real* from, char* __restrict to, DType dtype, int64_t count) {
  with_dtype<DType::kF8, DType::kS8, DType::kBF16, DType::kF16, DType::kF32, DType::kF64>(dtype, [=](auto constant) {
    constexpr DType kDType = decltype(constant)::value;
    if constexpr (size_of(kDType) > 1 && std::is_same_v<RealOf<kDType>, Real>) {
      return copy<Real>(as_row(from), ArrayRef<kDType>{to}, 0, count);
    }
    for (int64_t i = 0; i < count; ++i) store(to, kDType, i, from[i]);
  });
}

// Finds a view's heads, and prefetches those of a later token, so that memory is busy while these are computed.
class HeadPointers {
 public:
  HeadPointers(const Job& job, const View& view, int64_t token_stride, int64_t min_tokens_ahead = 1)
      : head_stride_(view.head_stride), group_gap_(view.group_gap), bytes_(int64_t{job.width} * size_of(view.dtype)) {
    constexpr int64_t kBytesAhead = 2048;
    const int64_t tokens = ceil_div(kBytesAhead, job.heads * bytes_);
    ahead_ = token_stride * (tokens < min_tokens_ahead ? min_tokens_ahead : tokens);
  }

  JAX_ROPE_INLINE char* operator()(char* token, Head head) const {
    return token + head.number * head_stride_ + head.group * group_gap_;
  }

  // Call it from a pass's slowest loop, which gives memory the most time.
  JAX_ROPE_INLINE void prefetch(char* token, Head head) const {
    uintptr_t line = reinterpret_cast<uintptr_t>((*this)(token, head)) + ahead_;
    const uintptr_t end = line + bytes_;
    do {
      for (int i = 0; i < 4; ++i, line += kCacheLine) __builtin_prefetch(reinterpret_cast<const void*>(line));
    } while (line < end);
  }

 private:
  const int64_t head_stride_, group_gap_, bytes_;
  int64_t ahead_;
};

// As many of a token's heads as fit the L1 cache. They go through each step together.
struct HeadChunk {
  Head first;
  int32_t count;
  uint32_t heads_in_group;

  static int32_t size(const Job& job) {
    // Heads that lie far apart compete for the same few sets of the cache.
    const int32_t channels = tile_tokens(job) > 1 ? 512 : 2048;
    return job.heads_per_norm() > 1 ? job.heads : minimum(job.heads, ceil_div(channels, job.width));
  }

  // Calls `body` with each head's index in the chunk, and the head.
  template <class Body>
  JAX_ROPE_INLINE void for_each(const Body& body) const {
    Head head = first;
    for (int32_t i = 0; i < count; ++i) {
      body(i, head);
      if (++head.number == (head.group + 1) * heads_in_group) ++head.group;
    }
  }
};

template <class Body>
JAX_ROPE_INLINE void for_each_chunk(const Job& job, int32_t size, const Body& body) {
  for (int32_t first = 0; first < job.heads; first += size) {
    body(HeadChunk{job.head(first), minimum(size, job.heads - first), static_cast<uint32_t>(job.heads_in_group)});
  }
}

}  // namespace jax_rope::cpu::JAX_ROPE_ISA
