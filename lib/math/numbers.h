// Element types, and conversions between them that give the same bits on the CPU and the GPU.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <type_traits>

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#define JAX_ROPE_INLINE __host__ __device__ __forceinline__
#else
#define JAX_ROPE_INLINE inline __attribute__((always_inline))
#endif

namespace jax_rope {

// The low four bits are the size in bytes.
enum class DType : int32_t {
  kF8 = 0x01,
  kS8 = 0x11,
  kBF16 = 0x02,
  kF16 = 0x12,
  kF32 = 0x04,
  kS32 = 0x14,
  kU32 = 0x24,
  kF64 = 0x08,
  kS64 = 0x18,
};

JAX_ROPE_INLINE constexpr int size_of(DType dtype) { return static_cast<int>(dtype) & 0xF; }

template <class Real>
using BitsOf = std::conditional_t<sizeof(Real) == 4, uint32_t, uint64_t>;

template <class To, class From>
JAX_ROPE_INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

template <class T>
JAX_ROPE_INLINE constexpr T ceil_div(T a, T b) {
  return (a + b - 1) / b;
}

template <class T>
JAX_ROPE_INLINE constexpr T minimum(T a, T b) {
  return b < a ? b : a;
}

// The host conversions have no branches, so that loops over them vectorise. All round to nearest, ties to even.

JAX_ROPE_INLINE uint32_t select_bits(bool condition, uint32_t if_true, uint32_t if_false) {
  const uint32_t mask = 0u - condition;
  return (if_true & mask) | (if_false & ~mask);
}

// Rounds a magnitude to a float of kMantissa bits whose exponent has the bias kBias. Ignores overflow.
template <int kMantissa, int kBias>
JAX_ROPE_INLINE uint32_t round_magnitude(uint32_t bits) {
  constexpr int kDropped = 23 - kMantissa;
  // Adding this power of two leaves a subnormal's rounded mantissa in the low bits of the sum.
  constexpr uint32_t kAligner = uint32_t{127 - kBias + 1 + kDropped} << 23;
  const uint32_t subnormal = bit_cast<uint32_t>(bit_cast<float>(bits) + bit_cast<float>(kAligner)) - kAligner;
  const uint32_t rounded = bits + (1u << (kDropped - 1)) - 1 + ((bits >> kDropped) & 1);
  const uint32_t normal = (rounded >> kDropped) - (uint32_t{127 - kBias} << kMantissa);
  return select_bits(bits < uint32_t{127 - kBias + 1} << 23, subnormal, normal);
}

constexpr uint32_t kFloatInfinity = 0x7F800000;

JAX_ROPE_INLINE float from_bf16(uint16_t bits) { return bit_cast<float>(uint32_t{bits} << 16); }

JAX_ROPE_INLINE uint16_t to_bf16(float value) {
#ifdef __CUDA_ARCH__
  return __bfloat16_as_ushort(__float2bfloat16_rn(value));
#else
  const uint32_t bits = bit_cast<uint32_t>(value);
  return (value != value ? 0x7FC00000 : bits + 0x7FFF + ((bits >> 16) & 1)) >> 16;
#endif
}

JAX_ROPE_INLINE float from_f16(uint16_t bits) {
#ifdef __CUDA_ARCH__
  return __half2float(__ushort_as_half(bits));
#else
  const uint32_t magnitude = bits & 0x7FFFu, moved = magnitude << 13;
  const uint32_t subnormal = bit_cast<uint32_t>(static_cast<float>(static_cast<int32_t>(magnitude)) * 0x1p-24f);
  const uint32_t finite = select_bits(magnitude < 0x0400, subnormal, moved + ((127u - 15) << 23));
  return bit_cast<float>(select_bits(magnitude < 0x7C00, finite, moved | kFloatInfinity) | (bits & 0x8000u) << 16);
#endif
}

JAX_ROPE_INLINE uint16_t to_f16(float value) {
#ifdef __CUDA_ARCH__
  return __half_as_ushort(__float2half_rn(value));
#else
  const uint32_t bits = bit_cast<uint32_t>(value), magnitude = bits & 0x7FFFFFFF;
  const uint32_t rounded = minimum(round_magnitude<10, 15>(magnitude), 0x7C00u);
  return select_bits(magnitude > kFloatInfinity, 0x7E00, rounded) | (bits >> 16 & 0x8000);
#endif
}

// float8_e4m3fn, saturating.
JAX_ROPE_INLINE uint8_t to_f8(float value) {
  const uint32_t bits = bit_cast<uint32_t>(value), magnitude = bits & 0x7FFFFFFF;
  const uint32_t rounded = minimum(round_magnitude<3, 7>(magnitude), 0x7Eu);
  return select_bits(magnitude > kFloatInfinity, 0x7F, rounded) | (bits >> 24 & 0x80);
}

// Within ±127, and 0 for NaN.
template <class Real>
JAX_ROPE_INLINE int8_t to_s8(Real value) {
  const Real clamped = value > 127 ? 127 : value >= -127 ? value : value == value ? -127 : 0;
  // Adding this leaves the nearest integer in the low bits of the sum.
  constexpr Real kRounder = sizeof(Real) == 4 ? 0x1.8p23 : 0x1.8p52;
  return static_cast<int8_t>(bit_cast<BitsOf<Real>>(clamped + kRounder));
}

// Returns the bits of one element of 2, 4 or 8 bytes.
JAX_ROPE_INLINE uint64_t load_bits(const char* address, DType dtype) {
  uint64_t bits = 0;
  if (size_of(dtype) == 4) bits = *reinterpret_cast<const uint32_t*>(address);
  if (size_of(dtype) == 2) bits = *reinterpret_cast<const uint16_t*>(address);
  if (size_of(dtype) == 8) bits = *reinterpret_cast<const uint64_t*>(address);
  return bits;
}

JAX_ROPE_INLINE int64_t decode_integer(uint64_t bits, DType dtype) {
  return dtype == DType::kS32 ? static_cast<int32_t>(bits) : static_cast<int64_t>(bits);
}

// Takes the bits of an integer, a float32 or a float64.
JAX_ROPE_INLINE double decode_double(uint64_t bits, DType dtype) {
  if (dtype == DType::kF32) return bit_cast<float>(static_cast<uint32_t>(bits));
  return dtype == DType::kF64 ? bit_cast<double>(bits) : static_cast<double>(decode_integer(bits, dtype));
}

template <class Real>
JAX_ROPE_INLINE Real load(const char* array, DType dtype, int64_t i) {
  const uint64_t bits = load_bits(array + i * size_of(dtype), dtype);
  if (dtype == DType::kF64) return static_cast<Real>(bit_cast<double>(bits));
  const float half = dtype == DType::kF16 ? from_f16(bits) : from_bf16(bits);
  return dtype == DType::kF32 ? bit_cast<float>(static_cast<uint32_t>(bits)) : half;
}

template <class Real>
JAX_ROPE_INLINE void store_float(char* array, DType dtype, int64_t i, Real value) {
  if (dtype == DType::kBF16) reinterpret_cast<uint16_t*>(array)[i] = to_bf16(static_cast<float>(value));
  if (dtype == DType::kF16) reinterpret_cast<uint16_t*>(array)[i] = to_f16(static_cast<float>(value));
  if (dtype == DType::kF32) reinterpret_cast<float*>(array)[i] = static_cast<float>(value);
  if (dtype == DType::kF64) reinterpret_cast<double*>(array)[i] = value;
}

template <class Real>
JAX_ROPE_INLINE void store(char* array, DType dtype, int64_t i, Real value) {
  if (dtype == DType::kF8) reinterpret_cast<uint8_t*>(array)[i] = to_f8(static_cast<float>(value));
  if (dtype == DType::kS8) reinterpret_cast<int8_t*>(array)[i] = to_s8(value);
  store_float(array, dtype, i, value);
}

}  // namespace jax_rope
