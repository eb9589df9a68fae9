// The builds of the tiled kernels. A build is an instantiation of a kernel's template for one set of features.
//
// Code that never runs still costs registers and instruction fetches. So the forward and backward kernels each have
// several builds, and a launch gets the first one listed that has every feature it needs.
#pragma once

#include "math/numbers.h"

namespace jax_rope::cuda {

using Features = uint32_t;

constexpr Features kAnyAngles = 1 << 0;     // Tables, or anything but int32 positions and float32 frequencies.
constexpr Features kFoldedNorm = 1 << 1;    // An RMS norm whose weight is multiplied into the coefficients.
constexpr Features kUnfoldedNorm = 1 << 2;  // A norm whose weight each thread reads for itself.
constexpr Features kCrossWarp = 1 << 3;     // A norm over all heads, over more than a warp, or over part of a head.
constexpr Features kLayerNorm = 1 << 4;     // A norm that subtracts the mean, or has a bias.
constexpr Features kNormLast = 1 << 5;      // A norm after the rotation.
constexpr Features kMultiply = 1 << 6;      // A `Multiplier`.
constexpr Features kCacheWrite = 1 << 7;
constexpr Features kCacheCast = 1 << 8;  // A cache of another dtype than the source's.
// These are rare, and so share a bit: angles that differ by head, moments as an operand, and a cast to 16 or 32 bits.
constexpr Features kHeadAngles = 1 << 9, kGivenMoments = kHeadAngles, kFloatCast = kHeadAngles;
constexpr Features kAngleOrGridTables = 1 << 10;  // `Angles::holds_angles` or `Angles::grid_width`.
// For a backward pass whose norm needs more threads than would fit: fewer registers, and fewer pipeline stages.
constexpr Features kLargeBlock = 1 << 11;
// For one whose norm needs just too many threads for two blocks to share a multiprocessor: fewer registers.
constexpr Features kMediumBlock = 1 << 12;
// The build has the fast path `rotate_by_word()`, for jobs that need only the coefficients. No launch requires it.
constexpr Features kRotateByWord = 1 << 13;
constexpr Features kAllOptions = (kLargeBlock - 1) & ~kFoldedNorm;

struct Build {
  Features features;
  int min_vector_bytes;
};

inline constexpr Build kForwardBuilds[] = {
    {kRotateByWord, 8},
    {kRotateByWord | kAnyAngles | kAngleOrGridTables, 16},
    {kRotateByWord | kFoldedNorm | kCacheWrite, 16},
    {kRotateByWord | kFoldedNorm | kCacheWrite | kAnyAngles | kMultiply, 4},
    {kRotateByWord | kFoldedNorm | kCacheWrite | kCacheCast, 16},
    {kRotateByWord | kUnfoldedNorm | kCacheWrite | kCrossWarp, 16},
    {kUnfoldedNorm | kCacheWrite | kAnyAngles | kMultiply | kCrossWarp, 16},
    {kUnfoldedNorm | kCacheWrite | kAnyAngles | kMultiply | kNormLast, 16},
    {kUnfoldedNorm | kCacheWrite | kAnyAngles | kMultiply | kLayerNorm, 16},
    {kAllOptions, 8},
};

inline constexpr Build kBackwardBuilds[] = {
    {kUnfoldedNorm | kAnyAngles, 8},
    {kUnfoldedNorm | kAnyAngles | kCrossWarp, 16},
    {kUnfoldedNorm | kAnyAngles | kCrossWarp | kMediumBlock, 16},
    {kUnfoldedNorm | kAnyAngles | kMultiply | kLayerNorm | kNormLast, 16},
    {kAllOptions, 8},
    {kAllOptions | kLargeBlock, 16},
};

JAX_ROPE_INLINE constexpr int forward_registers(Features features) { return features & kHeadAngles ? 80 : 64; }

// With 96, two blocks that each hold 40 heads share a multiprocessor. A lone block is up to 7% slower for it.
JAX_ROPE_INLINE constexpr int backward_registers(Features features) {
  return features & kLargeBlock ? 64 : features & kMediumBlock ? 96 : 128;
}

// See `Launch::separate_jobs`. Beside a layer norm's registers, it is only worth having where a norm needs it.
JAX_ROPE_INLINE constexpr bool supports_separate_backward(Features features) {
  return features & kCrossWarp || !(features & kLayerNorm);
}

// See `Launch::tokens_first`. With a norm, that order gains nothing and costs registers.
JAX_ROPE_INLINE constexpr bool supports_tokens_first(Features features) {
  return !(features & (kFoldedNorm | kUnfoldedNorm));
}

// In the backward pass, a thread has this many tokens in flight. More spread its reads over too much memory.
JAX_ROPE_INLINE constexpr int pipeline_stages(Features features) { return features & kLargeBlock ? 2 : 3; }

}  // namespace jax_rope::cuda
