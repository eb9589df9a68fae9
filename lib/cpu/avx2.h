// The plain rotation of a 16-bit row, in registers from load to store. The loops of `rows.h` make three passes, which
// leaves them bound by their instructions, and compilers do not fuse them.
#pragma once

#include "cpu/f16c.h"
#include "math/numbers.h"

namespace jax_rope::cpu {

#ifdef __x86_64__

inline const bool kHasAvx2 = kHasF16C && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");

#define JAX_ROPE_AVX2 __attribute__((target("avx2,fma,f16c"))) inline

typedef float Floats __attribute__((vector_size(32)));
typedef uint32_t Words __attribute__((vector_size(32)));

// Two vectors of channels, which narrow into one.
struct Chunk {
  static constexpr int kChannels = 16;
  Floats low, high;
};

template <DType kDType>
JAX_ROPE_AVX2 Floats widen_vector(const uint16_t* from) {
  const __m128i bits = _mm_loadu_si128(reinterpret_cast<const __m128i*>(from));
  if constexpr (kDType == DType::kF16) return _mm256_cvtph_ps(bits);
  return Floats(Words(_mm256_cvtepu16_epi32(bits)) << 16);
}

template <DType kDType>
JAX_ROPE_AVX2 Chunk widen_chunk(const uint16_t* from) {
  return {widen_vector<kDType>(from), widen_vector<kDType>(from + 8)};
}

// As `to_bf16`, with each result in the low half of its word.
JAX_ROPE_AVX2 __m256i round_to_bf16(Floats values) {
  const Words bits = Words(values);
  return __m256i((values != values ? 0x7FC00000 : bits + 0x7FFF + ((bits >> 16) & 1)) >> 16);
}

template <DType kDType>
JAX_ROPE_AVX2 void combine_and_store(Chunk values, Chunk partners, const float* own, const float* other, uint16_t* to) {
  const Floats low = _mm256_loadu_ps(own) * values.low + _mm256_loadu_ps(other) * partners.low;
  const Floats high = _mm256_loadu_ps(own + 8) * values.high + _mm256_loadu_ps(other + 8) * partners.high;
  if constexpr (kDType == DType::kF16) {
    _mm_storeu_si128(reinterpret_cast<__m128i*>(to), _mm256_cvtps_ph(low, _MM_FROUND_TO_NEAREST_INT));
    _mm_storeu_si128(reinterpret_cast<__m128i*>(to + 8), _mm256_cvtps_ph(high, _MM_FROUND_TO_NEAREST_INT));
  } else {
    const __m256i packed = _mm256_packus_epi32(round_to_bf16(low), round_to_bf16(high));
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(to), _mm256_permute4x64_epi64(packed, _MM_SHUFFLE(3, 1, 2, 0)));
  }
}

template <DType kDType>
JAX_ROPE_AVX2 void rotate_chunks(const uint16_t* from, uint16_t* to, const float* own, const float* other, int64_t dim,
                                 int64_t pair_distance) {
  if (pair_distance == 1) {
    constexpr int kSwap = _MM_SHUFFLE(2, 3, 0, 1);
    for (int64_t c = 0; c < dim; c += Chunk::kChannels) {
      const Chunk x = widen_chunk<kDType>(from + c);
      const Chunk partners{_mm256_permute_ps(x.low, kSwap), _mm256_permute_ps(x.high, kSwap)};
      combine_and_store<kDType>(x, partners, own + c, other + c, to + c);
    }
    return;
  }
  for (int64_t block = 0; block < dim; block += 2 * pair_distance) {
    for (int64_t a = block, b = a + pair_distance; a < block + pair_distance;
         a += Chunk::kChannels, b += Chunk::kChannels) {
      const Chunk first = widen_chunk<kDType>(from + a);
      const Chunk second = widen_chunk<kDType>(from + b);
      combine_and_store<kDType>(first, second, own + a, other + a, to + a);
      combine_and_store<kDType>(second, first, own + b, other + b, to + b);
    }
  }
}

// Does nothing, and returns false, unless the processor can and the span splits into chunks. It may work in place.
inline bool rotate_with_avx2(const char* source, char* target, DType dtype, const float* own, const float* other,
                             int64_t dim, int64_t pair_distance) {
  if (!kHasAvx2 || (pair_distance == 1 ? dim : pair_distance) % Chunk::kChannels) return false;
  const auto* from = reinterpret_cast<const uint16_t*>(source);
  auto* to = reinterpret_cast<uint16_t*>(target);
  dtype == DType::kF16 ? rotate_chunks<DType::kF16>(from, to, own, other, dim, pair_distance)
                       : rotate_chunks<DType::kBF16>(from, to, own, other, dim, pair_distance);
  return true;
}

#else

inline bool rotate_with_avx2(const char*, char*, DType, const float*, const float*, int64_t, int64_t) { return false; }

#endif

}  // namespace jax_rope::cpu
