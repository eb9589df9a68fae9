// Channels as a thread holds them. A vector moves in one load or store. It is made of words, which are two adjacent
// channels, as in `__half2`.
#pragma once

#include <type_traits>

#include "math/numbers.h"

namespace jax_rope::cuda {

__device__ __forceinline__ void prefetch(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" : : "l"(address));
}

template <DType kDType>
struct Word {
  uint32_t bits;

  __device__ __forceinline__ float2 unpack() const {
    if constexpr (kDType == DType::kF16) return __half22float2(bit_cast<__half2>(bits));
    return {bit_cast<float>(bits << 16), bit_cast<float>(bits & 0xFFFF0000u)};
  }

  __device__ __forceinline__ void pack(float2 values) {
    if constexpr (kDType == DType::kF16) bits = bit_cast<uint32_t>(__float22half2_rn(values));
    if constexpr (kDType == DType::kBF16) bits = bit_cast<uint32_t>(__float22bfloat162_rn(values));
  }
};

template <>
struct Word<DType::kF32> {
  float2 values;

  __device__ __forceinline__ float2 unpack() const { return values; }
  __device__ __forceinline__ void pack(float2 new_values) { values = new_values; }
};

template <>
struct Word<DType::kF8> {
  uint16_t bits;

  __device__ __forceinline__ void pack(float2 values) {
#if __CUDA_ARCH__ >= 890
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(bits) : "f"(values.y), "f"(values.x));
#else
    bits = to_f8(values.x) | to_f8(values.y) << 8;
#endif
  }
};

template <>
struct Word<DType::kS8> {
  uint16_t bits;

  __device__ __forceinline__ void pack(float2 values) {
    // As `to_s8`. The conversion gives 0 for NaN, and packing saturates.
    const auto rounded = [](float value) { return max(__float2int_rn(value), -127); };
    uint32_t packed;
    asm("cvt.pack.sat.s8.s32.b32 %0, %1, %2, 0;" : "=r"(packed) : "r"(rounded(values.y)), "r"(rounded(values.x)));
    bits = packed;
  }
};

struct TwoUint4 {
  uint4 low, high;
};

// What the compiler moves with the fewest instructions.
template <int kBytes>
using Bytes = std::conditional_t<
    kBytes == 32, TwoUint4,
    std::conditional_t<kBytes == 16, uint4,
                       std::conditional_t<kBytes == 8, uint2, std::conditional_t<kBytes == 4, uint32_t, uint16_t>>>>;

template <DType kElement, int kChannels>
struct Vector {
  static constexpr DType kDType = kElement;
  static constexpr int kSize = kChannels, kWords = kChannels / 2, kBytes = kChannels * size_of(kElement);
  using Bits = Bytes<kBytes>;
  static_assert(sizeof(Bits) == kBytes);

  Word<kElement> words[kWords];

  __device__ __forceinline__ void load(const char* data, uint32_t index = 0) {
    *this = bit_cast<Vector>(reinterpret_cast<const Bits*>(data)[index]);
  }

  __device__ __forceinline__ void store(char* data, uint32_t index) const {
    reinterpret_cast<Bits*>(data)[index] = bit_cast<Bits>(*this);
  }
};

// Calls `body` with a value of the `Vector` type of this dtype. Each dtype gets its own copy of the body.
template <int kChannels, class Body>
__device__ __forceinline__ void with_float_vector(DType dtype, const Body& body) {
  if (dtype == DType::kBF16) {
    body(Vector<DType::kBF16, kChannels>{});
  } else if (dtype == DType::kF32) {
    body(Vector<DType::kF32, kChannels>{});
  } else {
    body(Vector<DType::kF16, kChannels>{});
  }
}

}  // namespace jax_rope::cuda
