// Rotates a fragment. The method depends on which thread holds a channel's partner. `Angles` comes from `angles.cuh`.
#pragma once

#include "cuda/projection/angles.cuh"

namespace jax_rope::projection {

template <class Values>
struct Rotator {
  static constexpr int kHeadDim = Values::kHeadDim, kHeads = Values::kHeads, kHeadStripes = Values::kHeadStripes;
  static constexpr int kLanes = Values::kLanes, kRows = Values::kRows, kStripe = Values::kStripe;

  Values fragment;
  const Rotation& rotation;
  const PairTable<kHeadDim>& table;
  float scale;

  // Picks the fastest method. Models that rotate part of each head nearly all take its first half or quarter.
  template <class Destination>
  __device__ __forceinline__ void dispatch(const Positions<Values>& positions, const Destination& destination) const {
    const FastAngles<Values, true> angles{table, positions};
    if (rotation.pair_distance == 1 && !rotation.axes) return interleaved(FastAngles<Values, false>{table, positions});
    if (!front_halves<kHeadDim / 4>(angles) && !front_halves<kHeadDim / 8>(angles)) any_span(angles, destination);
  }

  template <class Angles, class Destination>
  __device__ __forceinline__ void any_span(const Angles& angles, const Destination& destination) const {
    rotation.pair_distance == 1 ? interleaved(angles) : through_shared_memory(angles, destination.scratch());
  }

  // Half pairing over the first 2 * kDistance channels: a thread holds both partners.
  template <int kDistance, class Angles>
  __device__ __forceinline__ void halves(const Angles& angles) const {
    unrolled<kDistance / kStripe>([&](int stripe) {
      const uint32_t first = kStripe * stripe + 2 * Values::lane();
      unrolled<2 * kRows>([&](int i) {
        const int side = i / kRows, row = i % kRows;
        const PairCoefficients<float> rotate = angles.at(
            Pair{first, first, first + kDistance, side, false, stripe, stripe + kDistance / kStripe}, row, scale);
        unrolled<kHeads>([&](int head) {
          rotate_pair(rotate, fragment(head, stripe, row, side),
                      fragment(head, stripe + kDistance / kStripe, row, side));
        });
      });
    });
  }

  // Interleaved pairing: a thread's two adjacent channels are partners.
  template <bool kWholeHead = false, class Angles>
  __device__ __forceinline__ void interleaved(const Angles& angles) const {
    near_span<kWholeHead>([&](int stripe) {
      const uint32_t number = kLanes * stripe + Values::lane() - (kWholeHead ? 0 : rotation.start / 2);
      const bool in_span = kWholeHead || number < rotation.dim / 2;
      unrolled<kRows>([&](int row) {
        const Pair pair = Pair::interleaved(in_span ? number : 0, kWholeHead ? stripe : Pair::kUnknown);
        const PairCoefficients<float> rotate = angles.at(pair, row, scale);
        unrolled<kHeads>([&](int head) {
          float &a = fragment(head, stripe, row, 0), &b = fragment(head, stripe, row, 1);
          kWholeHead ? rotate_pair(rotate, a, b) : rotate_pair(rotate, a, b, in_span);
        });
      });
    });
  }

  // Makes the span NaN, for the tokens that `is_spoilt(row)` picks.
  template <class Predicate>
  __device__ __forceinline__ void spoil(const Predicate& is_spoilt) const {
    unrolled<kHeads * kRows>([&](int i) {
      fragment.for_each(i / kRows, i % kRows, [&](float& value, int stripe, int) {
        const uint32_t inside = kStripe * stripe + 2 * Values::lane() - rotation.start;
        value = select(is_spoilt(i % kRows) && inside < rotation.dim, NAN, value);
      });
    });
  }

 private:
  // Returns whether that is the pairing, and a thread holds both partners.
  template <int kDistance, class Angles>
  __device__ __forceinline__ bool front_halves(const Angles& angles) const {
    if constexpr (kDistance % kStripe == 0) {
      if (rotation.start == 0 && rotation.dim == 2 * kDistance && rotation.pair_distance == kDistance) {
        return halves<kDistance>(angles), true;
      }
    }
    return false;
  }

  // Any other half pairing. Registers cannot be indexed at run time, so one side of one row at a time is rotated in
  // shared memory. There each lane takes whole pairs.
  template <class Angles>
  __device__ __forceinline__ void through_shared_memory(const Angles& angles, typename Values::Scratch& scratch) const {
    const auto channel_in = [&](int head, uint32_t channel) -> float& {
      return scratch[head * kHeadStripes + channel / kStripe][lane_id() - Values::lane() + channel % kStripe / 2];
    };
    unrolled<2 * kRows>([&](int i) {
      const int row = i / 2, side = i % 2;
      const auto for_span = [&](const auto& body) {
        near_span([&](int stripe) {
          unrolled<kHeads>([&](int head) {
            body(fragment(head, stripe, row, side), scratch[head * kHeadStripes + stripe][lane_id()]);
          });
        });
      };
      for_span([](float value, float& stored) { stored = value; });
      __syncwarp();
#pragma unroll 2
      for (int32_t first = 0; first < rotation.dim / 2; first += kStripe) {
        const bool exists = first + 2 * Values::lane() < rotation.dim / 2;
        const uint32_t number = exists ? first + 2 * Values::lane() : 0;
        const uint32_t a = table.first_channels[number], b = a + rotation.pair_distance;
        const PairCoefficients<float> rotate = angles.at(Pair{number, a, b, side}, row, scale);
        unrolled<kHeads>([&](int head) {
          if (exists) rotate_pair(rotate, channel_in(head, rotation.start + a), channel_in(head, rotation.start + b));
        });
      }
      __syncwarp();
      for_span([](float& value, float stored) { value = stored; });
    });
  }

  // Calls `body` for the stripes of a head, skipping groups that miss the span. Smaller groups would expose latencies.
  template <bool kWholeHead = false, class Body>
  __device__ __forceinline__ void near_span(const Body& body) const {
    constexpr int kGroup = minimum(4, kHeadStripes), kChannels = kGroup * kStripe;
    unrolled<kHeadDim / kChannels>([&](int group) {
      const bool misses =
          kChannels * (group + 1) <= rotation.start || kChannels * group >= rotation.start + rotation.dim;
      if (kWholeHead || !misses) unrolled<kGroup>([&](int i) { body(kGroup * group + i); });
    });
  }
};

}  // namespace jax_rope::projection
