// What a tiled kernel is compiled to handle.
//
// There is one forward kernel and one backward kernel, but code that is never run still costs time, in registers and
// instruction fetches. So each is built several times, and a launch gets the first build that has all it needs.
#pragma once

#include "math/numbers.h"

namespace jax_rope::cuda {

using Features = uint32_t;

constexpr Features kOtherAngles = 1 << 0;  // Anything but int32 positions and float32 frequencies.
constexpr Features kFoldedNorm = 1 << 1;   // An RMS norm whose weights are folded into the coefficients.
constexpr Features kOwnWeights = 1 << 2;   // A norm whose weights each thread reads for itself.
constexpr Features kAcrossWarps = 1 << 3;  // A norm over all heads, a head wider than a warp, or a latent.
constexpr Features kCentered = 1 << 4;     // A layer norm, or a bias.
constexpr Features kAfterRope = 1 << 5;
constexpr Features kMultiplies = 1 << 6;
constexpr Features kCaches = 1 << 7;
constexpr Features kConverts = 1 << 8;  // A cache of another dtype.
// Angles for each head, given moments, or a cache of wider floats.
constexpr Features kRareOptions = 1 << 9;
constexpr Features kPortTables = 1 << 10;  // Tables as other libraries keep them: of angles, or of a grid.
// For a backward pass whose norm needs more threads than fit otherwise: fewer registers, and a shorter queue.
constexpr Features kManyThreads = 1 << 11;
// Jobs that need only the coefficients have a shorter way through the forward pass. No launch requires it.
constexpr Features kPacked = 1 << 12;
constexpr Features kEveryOption = (kManyThreads - 1) & ~kFoldedNorm;

struct Build {
  Features features;
  int narrowest_vector;  // In bytes.
};

inline constexpr Build kForwardBuilds[] = {
    {kPacked, 8},
    {kPacked | kOtherAngles | kPortTables, 16},
    {kPacked | kFoldedNorm | kCaches, 16},
    {kPacked | kFoldedNorm | kCaches | kOtherAngles | kMultiplies, 4},
    {kPacked | kFoldedNorm | kCaches | kConverts, 16},
    {kPacked | kOwnWeights | kCaches | kAcrossWarps, 16},
    {kOwnWeights | kCaches | kOtherAngles | kMultiplies | kAcrossWarps, 16},
    {kOwnWeights | kCaches | kOtherAngles | kMultiplies | kAfterRope, 16},
    {kOwnWeights | kCaches | kOtherAngles | kMultiplies | kCentered, 16},
    {kEveryOption, 8},
};

inline constexpr Build kBackwardBuilds[] = {
    {kOwnWeights | kOtherAngles, 8},
    {kOwnWeights | kOtherAngles | kAcrossWarps, 16},
    {kOwnWeights | kOtherAngles | kMultiplies | kCentered | kAfterRope, 16},
    {kEveryOption, 8},
    {kEveryOption | kManyThreads, 16},
};

JAX_ROPE_INLINE constexpr int forward_registers(Features features) { return features & kRareOptions ? 80 : 64; }
JAX_ROPE_INLINE constexpr int backward_registers(Features features) { return features & kManyThreads ? 64 : 128; }

// Whether blocks may take all of a head's tokens first. With a norm, that gains nothing and costs registers.
JAX_ROPE_INLINE constexpr bool can_go_along_tokens(Features features) {
  return !(features & (kFoldedNorm | kOwnWeights));
}

// In the backward pass, a thread has this many tokens in flight. More spread its reads over too much memory.
JAX_ROPE_INLINE constexpr int queue_stages(Features features) { return features & kManyThreads ? 2 : 3; }

}  // namespace jax_rope::cuda
