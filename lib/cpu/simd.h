// SIMD vectors as wide as the instruction set that this is compiled for, and their loads and stores in any float dtype.
#pragma once

#include <utility>

#ifdef __AVX2__
#include <immintrin.h>
#endif

#include "math/numbers.h"

namespace jax_rope::cpu::JAX_ROPE_ISA {

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32;
#else
constexpr int kVectorBytes = 16;
#endif

template <class Real>
constexpr int kLanes = kVectorBytes / sizeof(Real);

template <class T, int kCount>
struct VectorOf {
  typedef T type __attribute__((vector_size(kCount * sizeof(T))));
};

template <class T, int kCount = kLanes<T>>
using Vector = typename VectorOf<T, kCount>::type;

using Words = Vector<uint32_t>;
using Halves = Vector<uint16_t, kLanes<float>>;

// The channels that one vector holds. At the end of a row they may not fill it.
struct Channels {
  int64_t first;
  int count;

  JAX_ROPE_INLINE Channels operator+(int64_t distance) const { return {first + distance, count}; }
};

// Lambdas that work on vectors must be inlined, or the vectors go through memory.
#define JAX_ROPE_LAMBDA __attribute__((always_inline))

template <class Real, class Body>
JAX_ROPE_INLINE void for_each_vector(int64_t first, int64_t count, const Body& body) {
  const int64_t end = first + count;
#pragma GCC unroll 2
  for (; first + kLanes<Real> <= end; first += kLanes<Real>) body(Channels{first, kLanes<Real>});
  if (__builtin_expect(first < end, 0)) body(Channels{first, static_cast<int>(end - first)});
}

// Lanes beyond `bytes` read as zero, and their memory is not touched.
template <class Bits>
JAX_ROPE_INLINE Bits load_bytes(const char* from, size_t bytes) {
  Bits bits{};
#ifdef __AVX512F__
  if (bytes < sizeof(Bits)) {
    const __m512i loaded = _mm512_maskz_loadu_epi8((uint64_t{1} << bytes) - 1, from);
    return memcpy(&bits, &loaded, sizeof(Bits)), bits;
  }
  bytes = sizeof(Bits);
#endif
  return memcpy(&bits, from, bytes), bits;
}

template <class Bits>
JAX_ROPE_INLINE void store_bytes(char* to, Bits bits, size_t bytes) {
#ifdef __AVX512F__
  if (bytes < sizeof(Bits)) {
    __m512i stored{};
    memcpy(&stored, &bits, sizeof(Bits));
    return _mm512_mask_storeu_epi8(to, (uint64_t{1} << bytes) - 1, stored);
  }
  bytes = sizeof(Bits);
#endif
  memcpy(to, &bits, bytes);
}

// Compilers find none of these instructions for themselves.
#if defined(__AVX512F__)
JAX_ROPE_INLINE Words zero_extend(Halves bits) { return Words(_mm512_maskz_cvtepu16_epi32(0xFFFF, __m256i(bits))); }
JAX_ROPE_INLINE Halves upper_halves(Words bits) { return __builtin_convertvector(bits >> 16, Halves); }
JAX_ROPE_INLINE Vector<float> f16_to_float(Halves bits) { return _mm512_maskz_cvtph_ps(0xFFFF, __m256i(bits)); }
JAX_ROPE_INLINE Halves float_to_f16(Vector<float> values) { return Halves(_mm512_maskz_cvtps_ph(0xFFFF, values, 0)); }
#elif defined(__AVX2__)
JAX_ROPE_INLINE Words zero_extend(Halves bits) { return Words(_mm256_cvtepu16_epi32(__m128i(bits))); }
JAX_ROPE_INLINE Halves upper_halves(Words bits) {
  const __m256i gathered = _mm256_shuffle_epi8(__m256i(bits), _mm256_set1_epi64x(0x0F0E0B0A07060302));
  return Halves(_mm256_castsi256_si128(_mm256_permute4x64_epi64(gathered, _MM_SHUFFLE(0, 0, 2, 0))));
}
JAX_ROPE_INLINE Vector<float> f16_to_float(Halves bits) { return _mm256_cvtph_ps(__m128i(bits)); }
JAX_ROPE_INLINE Halves float_to_f16(Vector<float> values) { return Halves(_mm256_cvtps_ph(values, 0)); }
#else
JAX_ROPE_INLINE Words zero_extend(Halves bits) { return __builtin_convertvector(bits, Words); }
JAX_ROPE_INLINE Halves upper_halves(Words bits) { return __builtin_convertvector(bits >> 16, Halves); }
JAX_ROPE_INLINE Vector<float> f16_to_float(Halves bits) {
  return Vector<float>{from_f16(bits[0]), from_f16(bits[1]), from_f16(bits[2]), from_f16(bits[3])};
}
JAX_ROPE_INLINE Halves float_to_f16(Vector<float> values) {
  return Halves{to_f16(values[0]), to_f16(values[1]), to_f16(values[2]), to_f16(values[3])};
}
#endif

// As `to_bf16`.
JAX_ROPE_INLINE Halves float_to_bf16(Vector<float> values) {
  const Words bits = Words(values), nan = Words{} + 0x7FC00000;
  return upper_halves(values != values ? nan : bits + 0x7FFF + ((bits >> 16) & 1));
}

template <DType kDType>
using RealOf = std::conditional_t<kDType == DType::kF64, double, float>;

template <DType kDType>
struct ArrayRef {
  using Values = Vector<RealOf<kDType>>;
  static constexpr int kSize = size_of(kDType);

  char* data;

  JAX_ROPE_INLINE Values operator()(Channels c) const {
    const auto bits =
        load_bytes<std::conditional_t<kSize == 2, Halves, Values>>(data + c.first * kSize, c.count * kSize);
    if constexpr (kDType == DType::kBF16) return Values(zero_extend(bits) << 16);
    if constexpr (kDType == DType::kF16) return f16_to_float(bits);
    if constexpr (kSize > 2) return bits;
  }

  JAX_ROPE_INLINE void operator()(Channels c, Values values) const {
    char* to = data + c.first * kSize;
    if constexpr (kDType == DType::kBF16) store_bytes(to, float_to_bf16(values), c.count * kSize);
    if constexpr (kDType == DType::kF16) store_bytes(to, float_to_f16(values), c.count * kSize);
    if constexpr (kSize > 2) store_bytes(to, values, c.count * kSize);
  }
};

// Stores two vectors.
template <class Write, class Values>
JAX_ROPE_INLINE void write_two(const Write write, Channels a, Values first, Channels b, Values second) {
  write(a, first), write(b, second);
}

#if defined(__AVX2__) && !defined(__AVX512F__)
// Rounding is most of the work on bfloat16. Split into halves of 16 bits, two vectors are rounded for the price of one.
JAX_ROPE_INLINE void write_two(const ArrayRef<DType::kBF16> array, Channels a, Vector<float> first, Channels b,
                               Vector<float> second) {
  const __m256i split = _mm256_broadcastsi128_si256(_mm_set_epi64x(0x0F0E0B0A07060302, 0x0D0C090805040100));
  const __m256i x = _mm256_shuffle_epi8(__m256i(first), split), y = _mm256_shuffle_epi8(__m256i(second), split);
  // Only a NaN is this large, and rounding it up would wrap around. Arithmetic leaves none that looks infinite here.
  const __m256i upper =
      _mm256_min_epu16(_mm256_min_epi16(_mm256_unpackhi_epi64(x, y), _mm256_set1_epi16(0x7FFE)), _mm256_set1_epi16(-2));
  const __m256i is_even = _mm256_andnot_si256(upper, _mm256_set1_epi16(1));
  const __m256i carry = _mm256_srli_epi16(_mm256_subs_epu16(_mm256_unpacklo_epi64(x, y), is_even), 15);
  const __m256i rounded = _mm256_permute4x64_epi64(_mm256_add_epi16(upper, carry), _MM_SHUFFLE(3, 1, 2, 0));
  store_bytes(array.data + 2 * a.first, _mm256_castsi256_si128(rounded), 2 * a.count);
  store_bytes(array.data + 2 * b.first, _mm256_extracti128_si256(rounded, 1), 2 * b.count);
}
#endif

template <class Real>
using Row = ArrayRef<sizeof(Real) == 8 ? DType::kF64 : DType::kF32>;

template <class Real>
JAX_ROPE_INLINE Row<Real> as_row(Real* values) {
  return {reinterpret_cast<char*>(values)};
}

// Gives lane i the value of lane i ^ kFlip.
template <int kFlip, class Values, size_t... kLane>
JAX_ROPE_INLINE Values shuffle_xor(Values values, std::index_sequence<kLane...>) {
  return Values{values[kLane ^ kFlip]...};
}

template <int kFlip, class Values>
JAX_ROPE_INLINE Values shuffle_xor(Values values) {
  return shuffle_xor<kFlip>(values, std::make_index_sequence<sizeof(Values) / sizeof(values[0])>{});
}

template <class Real, int kFlip = kLanes<Real> / 2>
JAX_ROPE_INLINE Real sum_of_lanes(Vector<Real> values) {
  if constexpr (kFlip == 0) return values[0];
  if constexpr (kFlip > 0) return sum_of_lanes<Real, kFlip / 2>(values + shuffle_xor<kFlip>(values));
}

}  // namespace jax_rope::cpu::JAX_ROPE_ISA
