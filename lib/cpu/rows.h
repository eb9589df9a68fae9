// Loops over one row of channels, written so that the compiler vectorises them.
#pragma once

#include <memory>
#include <type_traits>

#include "cpu/f16c.h"
#include "math/pair_math.h"

namespace jax_rope::cpu {

template <DType kDType, class Real>
void widen_as(const char* __restrict from, Real* __restrict to, int64_t count) {
  int64_t i = 0;
  if constexpr (kDType == DType::kF16 && std::is_same_v<Real, float>) i = widen_with_f16c(from, to, count);
  for (; i < count; ++i) {
    if constexpr (kDType == DType::kBF16) to[i] = from_bf16(reinterpret_cast<const uint16_t*>(from)[i]);
    if constexpr (kDType == DType::kF16) to[i] = from_f16(reinterpret_cast<const uint16_t*>(from)[i]);
    if constexpr (kDType == DType::kF32) to[i] = reinterpret_cast<const float*>(from)[i];
    if constexpr (kDType == DType::kF64) to[i] = static_cast<Real>(reinterpret_cast<const double*>(from)[i]);
  }
}

template <class Real>
void widen(const char* from, DType dtype, Real* to, int64_t count) {
  if (dtype == DType::kBF16) widen_as<DType::kBF16>(from, to, count);
  if (dtype == DType::kF16) widen_as<DType::kF16>(from, to, count);
  if (dtype == DType::kF32) widen_as<DType::kF32>(from, to, count);
  if (dtype == DType::kF64) widen_as<DType::kF64>(from, to, count);
}

template <DType kDType, class Real>
void narrow_as(const Real* __restrict from, char* __restrict to, int64_t count) {
  int64_t i = 0;
  if constexpr (kDType == DType::kF16 && std::is_same_v<Real, float>) i = narrow_with_f16c(from, to, count);
  for (; i < count; ++i) store(to, kDType, i, from[i]);
}

template <class Real>
void narrow(const Real* from, char* to, DType dtype, int64_t count) {
  if (dtype == DType::kF8) narrow_as<DType::kF8>(from, to, count);
  if (dtype == DType::kS8) narrow_as<DType::kS8>(from, to, count);
  if (dtype == DType::kBF16) narrow_as<DType::kBF16>(from, to, count);
  if (dtype == DType::kF16) narrow_as<DType::kF16>(from, to, count);
  if (dtype == DType::kF32) narrow_as<DType::kF32>(from, to, count);
  if (dtype == DType::kF64) narrow_as<DType::kF64>(from, to, count);
}

// Asks for what lies a little beyond a row, so that memory is busy while the row is worked on.
inline void prefetch_beyond(const char* row, int64_t bytes) {
  constexpr int64_t kLine = 64, kAhead = 2048;
  for (int64_t i = 0; i < bytes; i += kLine) {
    __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(row) + kAhead + i));
  }
}

// Calls `body(pair, a, b)` with each pair's number and its two channels. Iterations must be independent.
template <class Body>
void for_each_pair(int64_t dim, int64_t pair_distance, const Body& body) {
  if (pair_distance == 1) {
#pragma GCC ivdep
    for (int64_t pair = 0; pair < dim / 2; ++pair) body(pair, 2 * pair, 2 * pair + 1);
    return;
  }
  for (int64_t block = 0; block < dim; block += 2 * pair_distance) {
#pragma GCC ivdep
    for (int64_t i = 0; i < pair_distance; ++i) body(block / 2 + i, block + i, block + pair_distance + i);
  }
}

// Adds up `term(i)`. It keeps separate running sums, since the compiler may not reorder one.
template <class Real, class Term>
Real sum_of(int64_t count, const Term& term) {
  constexpr int kLanes = 16;
  Real sums[kLanes] = {};
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) {
#pragma GCC unroll 1
    for (int lane = 0; lane < kLanes; ++lane) sums[lane] += term(i + lane);
  }
  Real rest = 0;
  for (; i < count; ++i) rest += term(i);
#pragma GCC unroll 1
  for (int lane = 0; lane < 8; ++lane) sums[lane] += sums[lane + 8];
#pragma GCC unroll 1
  for (int lane = 0; lane < 4; ++lane) sums[lane] += sums[lane + 4];
  return (sums[0] + sums[2]) + (sums[1] + sums[3]) + rest;
}

// Working memory, aligned to cache lines, as a vector that straddles two costs twice as much.
template <class T>
class Rows {
 public:
  Rows(int64_t count, int64_t width)
      : pitch_(ceil_div(width, kPerLine) * kPerLine),
        memory_(new T[count * pitch_ + kPerLine]),
        first_(reinterpret_cast<T*>((reinterpret_cast<uintptr_t>(memory_.get()) + kLine - 1) & -kLine)) {}

  T* operator[](int64_t row) const { return first_ + row * pitch_; }

 private:
  static constexpr uintptr_t kLine = 64;
  static constexpr int64_t kPerLine = kLine / sizeof(T);
  int64_t pitch_;
  std::unique_ptr<T[]> memory_;
  T* first_;
};

}  // namespace jax_rope::cpu
