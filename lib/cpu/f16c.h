// float16 conversions in hardware, which compilers do not find for themselves. Each returns how many elements it
// converted: whole vectors only, and none on a processor without the instructions.
#pragma once

#include <cstdint>

#ifdef __x86_64__
#include <cpuid.h>
#include <immintrin.h>
#endif

namespace jax_rope::cpu {

#ifdef __x86_64__

inline const bool kHasF16C = [] {
  unsigned a, b, c, d;
  __builtin_cpu_init();
  return __builtin_cpu_supports("avx") && __get_cpuid(1, &a, &b, &c, &d) && c & bit_F16C;
}();

__attribute__((target("f16c"))) inline int64_t widen_vectors(const char* from, float* to, int64_t count) {
  for (int64_t i = 0; i + 8 <= count; i += 8) {
    _mm256_storeu_ps(to + i, _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from + 2 * i))));
  }
  return count & -8;
}

__attribute__((target("f16c"))) inline int64_t narrow_vectors(const float* from, char* to, int64_t count) {
  for (int64_t i = 0; i + 8 <= count; i += 8) {
    _mm_storeu_si128(reinterpret_cast<__m128i*>(to + 2 * i),
                     _mm256_cvtps_ph(_mm256_loadu_ps(from + i), _MM_FROUND_TO_NEAREST_INT));
  }
  return count & -8;
}

inline int64_t widen_with_f16c(const char* from, float* to, int64_t count) {
  return kHasF16C ? widen_vectors(from, to, count) : 0;
}
inline int64_t narrow_with_f16c(const float* from, char* to, int64_t count) {
  return kHasF16C ? narrow_vectors(from, to, count) : 0;
}

#else

inline int64_t widen_with_f16c(const char*, float*, int64_t) { return 0; }
inline int64_t narrow_with_f16c(const float*, char*, int64_t) { return 0; }

#endif

}  // namespace jax_rope::cpu
